"""rlpack's calls of torch's CUDA kernels, against torch's own checks of their arguments."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

from rlpack import Actor, Parallel, Spec, preprocess_thd
from rlpack.ops.attention import attention, by_flex, by_varlen
from rlpack.ops.fp8_blocks import quantize_blocks
from rlpack.ops.fp8_linear import scaled_mm_arguments
from rlpack.ops.runs import Runs
from tests.actor import test_pieces
from tests.actor.test_parallel import trainable

LENGTHS = [5, 9, 1]


def plain_runs():
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    packed = preprocess_thd(mask.long(), mask, Spec(recipe="none"), share_prefix=False)
    return Runs.of(packed.index)


def operands(width=64, **options):
    return [torch.randn(sum(LENGTHS), heads, width, **options) for heads in (6, 2, 2)]


def as_on_a_gpu(query, key, value, runs, scale):
    with mock.patch("rlpack.ops.attention._is_on_gpu", return_value=True):
        return attention(query, key, value, runs, scale)


def test_torch_accepts_the_varlen_call_in_both_passes():
    inputs = operands(dtype=torch.bfloat16, device="meta", requires_grad=True)
    with torch.profiler.profile() as profile:
        out = as_on_a_gpu(*inputs, plain_runs(), None)
        gradients = torch.autograd.grad(out, inputs, torch.empty_like(out))

    called = {event.name for event in profile.events()}
    assert {"torch_attn::_varlen_attn", "torch_attn::_varlen_attn_backward"} <= called
    assert [x.shape for x in gradients] == [x.shape for x in inputs]


def varlen_without_grouped_heads(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale=None, window_size=(-1, -1)
):
    """What torch 2.11's `varlen_attn` takes and computes."""
    assert cu_seq_q.dtype == cu_seq_k.dtype == torch.int32
    assert window_size == (-1, 0)
    query_counts = cu_seq_q.diff().tolist()
    key_counts = cu_seq_k.diff().tolist()
    assert (max_q, max_k) == (max(query_counts), max(key_counts))
    queries = query.transpose(0, 1).split(query_counts, 1)
    keys, values = (x.transpose(0, 1).split(key_counts, 1) for x in (key, value))
    outs = []
    for q, k, v in zip(queries, keys, values, strict=True):
        # Flash attention aligns the last query with the last key.
        mask = torch.ones(q.shape[1], k.shape[1]).tril(k.shape[1] - q.shape[1]).bool()
        outs.append(F.scaled_dot_product_attention(q, k, v, mask, scale=scale))
    return torch.cat(outs, 1).transpose(0, 1)


def test_the_oldest_torch_gets_a_key_head_for_each_query_head():
    torch.manual_seed(0)
    inputs = operands()
    with (
        mock.patch.object(torch, "__version__", type(torch.__version__)("2.11.0+cu130")),
        mock.patch.object(by_varlen, "varlen_attn", varlen_without_grouped_heads),
    ):
        actual = by_varlen.attend(*inputs, plain_runs(), 0.2)
    torch.testing.assert_close(actual, attention(*inputs, plain_runs(), 0.2))


@pytest.mark.parametrize("budget", [32, 64, 8192])
def test_shared_rows_and_pieces_stay_on_flash_attention(folders, budget):
    actor, optimizer = trainable(Actor, folders(), Parallel(), recipe="none", max_tokens=budget)
    batch = test_pieces.forest(1)
    with (
        mock.patch.object(torch, "__version__", type(torch.__version__)("2.11.0+cu130")),
        mock.patch.object(by_varlen, "varlen_attn", varlen_without_grouped_heads),
        mock.patch.object(by_varlen, "MOST_KEY_COPIES", 100),
        mock.patch("rlpack.actor.attention.attention", by_varlen.attend),
    ):
        out = actor.backward(*test_pieces.arguments(batch))
    test_pieces.assert_is_the_update(out, optimizer.gradients(), folders(), batch)


def test_context_parallel_ranks_all_take_one_kernel():
    packed = preprocess_thd(torch.ones(1, 16, dtype=torch.long), None, Spec(recipe="none", cp=2))
    inputs = [torch.randn(rows, 2, 64).bfloat16() for rows in (8, 16, 16)]
    with mock.patch.object(by_flex, "attend") as flex:
        out = as_on_a_gpu(*inputs, Runs.of(packed.index), None)
    assert out is flex.return_value


def masked_attention(query, key, value, runs, scale):
    """What flex_attention computes from the block mask: whole tiles, and masked ones by element."""
    mask = by_flex.block_mask(runs, query.device)
    seen = mask.mask_mod(0, 0, torch.arange(len(query))[:, None], torch.arange(len(key)))
    tiles = mask.to_dense()[0, 0].bool()
    for dim in 0, 1:
        tiles = tiles.repeat_interleave(by_flex.TILE, dim)
    seen = seen & tiles[: len(query), : len(key)]
    heads = (x.transpose(0, 1) for x in (query, key, value))
    return F.scaled_dot_product_attention(*heads, seen, scale=scale, enable_gqa=True).transpose(
        0, 1
    )


@pytest.mark.parametrize("budget", [32, 64])
def test_the_block_mask_of_pieces(folders, budget):
    actor, optimizer = trainable(Actor, folders(), Parallel(), recipe="none", max_tokens=budget)
    batch = test_pieces.forest(1)
    with mock.patch("rlpack.actor.attention.attention", masked_attention):
        out = actor.backward(*test_pieces.arguments(batch))
    test_pieces.assert_is_the_update(out, optimizer.gradients(), folders(), batch)


@pytest.mark.parametrize(
    ("width", "dtype"), [(100, torch.bfloat16), (512, torch.bfloat16), (64, torch.float32)]
)
def test_what_flash_attention_refuses_goes_to_flex_attention(width, dtype):
    with mock.patch.object(by_flex, "attend") as flex:
        out = as_on_a_gpu(*operands(width, dtype=dtype), plain_runs(), None)
    assert out is flex.return_value


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("block_rows", [1, 128])
@pytest.mark.parametrize(
    ("rows", "inner", "columns"), [(128, 128, 128), (256, 640, 384), (48, 512, 128)]
)
def test_torch_accepts_the_fp8_product(rows, inner, columns, block_rows, dtype):
    """Whole blocks only: this check rounds the count of blocks down, and the CUDA kernel's up."""
    a = quantize_blocks(torch.ones(rows, inner), 1)
    b = quantize_blocks(torch.ones(columns, inner), block_rows)
    arguments = scaled_mm_arguments(a, b)

    with FakeTensorMode():
        on_gpu = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda:0")
            if isinstance(x, torch.Tensor)
            else x
            for x in arguments
        ]
        out = F.scaled_mm(*on_gpu, output_dtype=dtype)

    assert out.shape == (rows, columns)
    assert out.dtype == dtype
