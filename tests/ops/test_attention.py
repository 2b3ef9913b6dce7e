import pytest
import torch
import torch.nn.functional as F

from rlpack import Spec, preprocess_bshd, preprocess_thd
from rlpack.ops.attention import attention
from rlpack.ops.runs import Runs
from rlpack.packing.cost import ALWAYS_SHARE
from tests import reference


def check(seed, kernel, device="cpu", dtype=torch.float32, tolerance=1e-5, backward=True, step=24):
    """Compare every cp rank's attention with one causal call for each sample.

    Nine consecutive seeds cover cp 1 to 3, each with shared prefixes, plain THD and BSHD.
    """
    ids, mask, _ = reference.batch(reference.random_tree(seed, step=step))
    spec = Spec(cp=1 + seed % 3)
    layout = ("shared", "thd", "bshd")[seed // 3 % 3]
    if layout == "bshd":
        index = preprocess_bshd(ids, mask, spec).index
    else:
        share_prefix = ALWAYS_SHARE if layout == "shared" else False
        index = preprocess_thd(ids, mask, spec, share_prefix=share_prefix).index

    torch.manual_seed(seed)
    inputs = [torch.randn(index.total, heads, 64, requires_grad=backward) for heads in (4, 2, 2)]
    q, k, v = (x.to(device, dtype) for x in inputs)
    shards = [
        kernel(q[rows], k, v, Runs.of(index, rank), None) for rank, rows in enumerate(index.shards)
    ]
    actual = torch.cat(shards)[index.places].float().cpu()

    samples = []
    for rows in torch.from_numpy(index.rows).split(index.lengths.tolist()):
        heads_first = [x[rows].transpose(0, 1) for x in inputs]
        out = F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
        samples.append(out.transpose(0, 1))
    expected = torch.cat(samples)
    assert reference.relative(actual, expected.detach()) < tolerance

    if backward:
        upstream = torch.randn_like(actual)
        actual_gradients = torch.autograd.grad(actual, inputs, upstream)
        expected_gradients = torch.autograd.grad(expected, inputs, upstream)
        for ours, theirs in zip(actual_gradients, expected_gradients, strict=True):
            assert reference.relative(ours, theirs) < tolerance


@pytest.mark.parametrize("seed", range(27))
def test_matches_one_causal_call_a_sample(seed):
    check(seed, attention)


@pytest.mark.parametrize("threads", [2, 3])
def test_key_heads_that_do_and_do_not_fill_the_threads(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    check(1, attention)


def test_bf16_stays_close_to_fp32():
    check(1, attention, dtype=torch.bfloat16, tolerance=2e-2)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("seed", [0, 1, 4, 8])
def test_the_gpus_block_mask(seed):
    """The GPU's kernel visits only the listed tiles, and masks only the partial ones."""
    from rlpack.ops import gpu_attention

    tile_size = 128

    def kernel(q, k, v, runs, scale):
        mask = gpu_attention.block_mask(runs, q.device)
        rows = torch.arange(len(q))
        keys = torch.arange(len(k))

        def listed(counts, tiles):
            """[rows, keys]: whether the pair lies in one of these tiles."""
            in_use = torch.arange(tiles.shape[-1]) < counts[0, 0, :, None]
            by_tile = torch.zeros_like(in_use).scatter(1, tiles[0, 0].long(), in_use)
            return by_tile[rows // tile_size][:, keys // tile_size]

        sees = mask.mask_mod(0, 0, rows[:, None], keys)
        in_full_tile = listed(mask.full_kv_num_blocks, mask.full_kv_indices)
        in_partial_tile = listed(mask.kv_num_blocks, mask.kv_indices)
        assert torch.equal(in_full_tile | (in_partial_tile & sees), sees)
        with torch.compiler.set_stance("force_eager"):
            return gpu_attention.flex(q, k, v, runs, scale)

    check(seed, kernel, backward=False, step=150)
