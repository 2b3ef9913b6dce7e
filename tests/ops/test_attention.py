from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from rlpack import Spec, preprocess_bshd, preprocess_thd
from rlpack.ops.attention import attention
from rlpack.ops.runs import Runs
from rlpack.packing.cost import ALWAYS_SHARE
from tests import reference


def check(seed, kernel, device="cpu", dtype=torch.float32, tolerance=1e-5, backward=True, step=24):
    """Every cp rank's attention against one causal call a sample."""
    ids, mask, _ = reference.batch(reference.random_tree(seed, step=step))
    spec, kind = Spec(cp=1 + seed % 3), seed // 3 % 3
    packed = preprocess_thd(ids, mask, spec, share_prefix=kind == 0 and ALWAYS_SHARE)
    index = (preprocess_bshd(ids, mask, spec) if kind == 2 else packed).index
    torch.manual_seed(seed)
    inputs = [torch.randn(index.total, heads, 64, requires_grad=backward) for heads in (4, 2, 2)]
    q, k, v = (x.to(device, dtype) for x in inputs)
    out = torch.cat(
        [
            kernel(q[rows], k, v, Runs.of(index, rank), None)
            for rank, rows in enumerate(index.shards)
        ]
    )
    actual, expected = out[index.places].float().cpu(), []
    for rows in torch.from_numpy(index.rows).split(index.lengths.tolist()):
        sample = [x[rows].transpose(0, 1) for x in inputs]
        expected.append(
            F.scaled_dot_product_attention(*sample, is_causal=True, enable_gqa=True).transpose(0, 1)
        )
    expected, upstream = torch.cat(expected), torch.randn_like(actual)
    assert reference.relative(actual, expected.detach()) < tolerance
    if backward:
        gradients = [torch.autograd.grad(y, inputs, upstream) for y in (actual, expected)]
        assert max(map(reference.relative, *gradients)) < tolerance


@pytest.mark.parametrize("seed", range(27))
def test_matches_one_causal_call_a_sample(seed):
    check(seed, attention)


@pytest.mark.parametrize("threads", [2, 3])
def test_key_heads_that_do_and_do_not_fill_the_threads(threads):
    with mock.patch.object(torch, "get_num_threads", lambda: threads):
        check(1, attention)


def test_bf16():
    check(1, attention, dtype=torch.bfloat16, tolerance=2e-2)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("seed", [0, 1, 4, 8])
def test_the_gpus_block_mask(seed):
    """The GPU's kernel visits only the listed tiles, and masks only the partial ones."""
    from rlpack.ops import gpu_attention

    def kernel(q, k, v, runs, scale):
        mask, rows, keys = (
            gpu_attention.block_mask(runs, q.device),
            torch.arange(len(q)),
            torch.arange(len(k)),
        )

        def listed(counts, tiles):
            used = torch.arange(tiles.shape[-1]) < counts[0, 0, :, None]
            return torch.zeros_like(used).scatter(1, tiles[0, 0].long(), used)[rows // 128][
                :, keys // 128
            ]

        sees = mask.mask_mod(0, 0, rows[:, None], keys)
        visited = (
            listed(mask.full_kv_num_blocks, mask.full_kv_indices)
            | listed(mask.kv_num_blocks, mask.kv_indices) & sees
        )
        assert torch.equal(visited, sees)
        with torch.compiler.set_stance("force_eager"):
            return gpu_attention.flex(q, k, v, runs, scale)

    check(seed, kernel, backward=False, step=150)
