import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from rlpack.ops.runs import Runs
from rlpack.ops.window import CPU_BLOCK_ROWS, Window, window_attention
from rlpack.packing.packed import preprocess_thd
from rlpack.packing.spec import Spec
from tests import reference as ref

CPU = torch.device("cpu")
SIZE = 50
RULES = {
    "sliding": lambda positions: positions - (SIZE - 1),
    "chunked": lambda positions: positions - positions % SIZE,
    "whole": lambda positions: positions * 0,
}


def window_of(packed, rule, device=CPU):
    positions = packed.position_ids[0].numpy()
    return Window.of(Runs.of(packed.index), positions, rule(positions), device)


def one_sample(query, key, value, rule):
    positions = torch.arange(len(query))
    sees = (positions <= positions[:, None]) & (positions >= rule(positions)[:, None])
    operands = (x.transpose(0, 1) for x in (query, key, value))
    return scaled_dot_product_attention(*operands, sees, enable_gqa=True).transpose(0, 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
@pytest.mark.parametrize("share", [False, True])
def test_matches_each_sample_by_itself(share, rule, device):
    torch.manual_seed(0)
    ids, mask, _ = ref.batch(ref.random_tree(3, count=12, step=150))
    packed = preprocess_thd(ids, mask, Spec(sequence_multiple=4), share_prefix=share)
    window = window_of(packed, rule, torch.device(device))
    rows = packed.shape[1]
    assert packed.shared == share
    assert rows > 2 * CPU_BLOCK_ROWS
    operands = [torch.randn(rows, heads, 8, requires_grad=True) for heads in (4, 2, 2)]

    out = window_attention(*(x.to(device) for x in operands), window).cpu()

    actual = packed.unpack(out)[mask > 0]
    unpacked = [packed.unpack(x) for x in operands]
    expected = torch.cat(
        [
            one_sample(*(x[row, real] for x in unpacked), rule)
            for row, real in enumerate(mask > 0)
            if real.any()
        ]
    )
    torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, operands, upstream),
        torch.autograd.grad(expected, operands, upstream),
        atol=1e-4,
        rtol=1e-4,
    )


def test_a_block_reads_one_window_of_keys_however_long_the_samples_are():
    packed = preprocess_thd(torch.arange(2 * 5000).view(2, -1))
    window = window_of(packed, RULES["sliding"])
    assert max(len(block.keys) for block in window.blocks) < CPU_BLOCK_ROWS + SIZE
