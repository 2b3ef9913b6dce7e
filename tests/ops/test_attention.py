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
    out = torch.cat([kernel(q[rows], k, v, Runs.of(index, rank), None) for rank, rows in enumerate(index.shards)])
    actual, expected = out[index.places].float().cpu(), []
    for rows in torch.from_numpy(index.rows).split(index.lengths.tolist()):
        sample = [x[rows].transpose(0, 1) for x in inputs]
        expected.append(F.scaled_dot_product_attention(*sample, is_causal=True, enable_gqa=True).transpose(0, 1))
    expected, upstream = torch.cat(expected), torch.randn_like(actual)
    assert reference.relative(actual, expected.detach()) < tolerance
    if backward:
        gradients = [torch.autograd.grad(y, inputs, upstream) for y in (actual, expected)]
        assert max(map(reference.relative, *gradients)) < tolerance


@pytest.mark.parametrize("seed", range(27))
def test_matches_one_causal_call_a_sample(seed):
    check(seed, attention)


def test_bf16():
    check(1, attention, dtype=torch.bfloat16, tolerance=2e-2)
