"""Recurrent layers over trees and pieces, against one row at a time for each sample."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rlpack.ops.handover import with_handovers
from rlpack.ops.recurrence import Recurrence
from rlpack.packing.batch import Batch
from rlpack.packing.cost import ALWAYS_SHARE
from rlpack.packing.lineage import Lineage
from rlpack.packing.pieces import Action
from rlpack.packing.ragged import Ragged
from rlpack.packing.request import Request
from rlpack.packing.schedule import Packing
from rlpack.packing.spec import Spec
from tests import reference as ref

VOCAB = 64
KEY_HEADS = 2
HEADS = 4
WIDTH = 16
SIZES = [KEY_HEADS * WIDTH, KEY_HEADS * WIDTH, HEADS * WIDTH, HEADS, HEADS]
CHANNELS = sum(SIZES)


class RowByRow:
    """The definitions, for one sample."""

    def convolve(self, name, x, weight, bias, dilation):
        padded = F.pad(x.T, ((weight.shape[1] - 1) * dilation, 0))
        return F.conv1d(padded, weight[:, None], bias, dilation=dilation, groups=len(weight)).T

    def gated_delta(self, name, query, key, value, log_decay, beta):
        query, key = (F.normalize(x, dim=-1) for x in (query, key))
        return self.state_space(name, query / WIDTH**0.5, key, value, log_decay, beta)

    def state_space(self, name, query, key, value, log_decay, beta=None):
        query, key = (x.repeat_interleave(HEADS // KEY_HEADS, 1) for x in (query, key))
        state = value.new_zeros(HEADS, WIDTH, WIDTH)
        outs = []
        for row, written in enumerate(value):
            state = state * log_decay[row, :, None, None].exp()
            if beta is not None:
                held = torch.einsum("hk,hkv->hv", key[row], state)
                written = beta[row, :, None] * (written - held)
            state = state + key[row, :, :, None] * written[:, None]
            outs.append(torch.einsum("hk,hkv->hv", query[row], state))
        return torch.stack(outs)


def layer(kind, recurrence, ids, weights, dtype=torch.float32):
    """[rows]: a convolution, a scan, and a sum that depends on each of its outputs."""
    table, taps, bias, readout = weights
    dilation = 2 if kind == "state_space" else 1
    mixed = recurrence.convolve("inputs", table[ids], taps, bias, dilation).to(dtype)
    query, key, value, decay, beta = mixed.split(SIZES, dim=1)
    operands = [x.unflatten(1, (-1, WIDTH)) for x in (query, key, value)]
    # The heads range from a long memory to hardly any.
    rates = torch.tensor([0.003, 0.03, 0.3, 10.0], device=ids.device)
    operands.append(-rates * F.softplus(decay.float()))
    if kind == "gated_delta":
        operands.append(beta.sigmoid())
    out = getattr(recurrence, kind)("state", *operands)
    return (out.flatten(1) * readout[ids]).sum(1)


def check(kind, seed, budget, device="cpu", dtype=torch.float32, tolerance=1e-5, backward=True):
    samples = [s for s in ref.random_tree(seed, vocab=VOCAB, step=[3, 40, 90][seed % 3]) if s[1:]]
    torch.manual_seed(seed)
    shapes = (VOCAB, CHANNELS), (CHANNELS, 4), (CHANNELS,), (VOCAB, HEADS * WIDTH)
    weights = [torch.randn(shape, requires_grad=True) for shape in shapes]
    expected = [layer(kind, RowByRow(), torch.tensor(ids[:-1]), weights) for ids in samples]
    expected = torch.cat([F.pad(out, (1, 0)) for out in expected])
    expected_gradients = torch.autograd.grad(expected.sum(), weights)

    lengths = np.array([len(ids) for ids in samples])
    packing = Packing(spec=Spec(recipe="none"), max_tokens=budget, cost=ALWAYS_SHARE)
    request = Request.of(Ragged(lengths), None, 1.0)
    work = Batch(np.concatenate(samples), lengths, packing).work(request, training=True)
    actual = torch.zeros_like(expected)
    kept = []
    for micro_batch, handover in with_handovers(work.micro_batches(torch.device(device))):
        action = micro_batch.step.action
        if action is not Action.RELEASE:
            packed = micro_batch.packed
            lineage = Lineage.of(packed.index, micro_batch.ancestors, handover.own is not None)
            recurrence = Recurrence(lineage, torch.device(device), handover)
            on_device = [weight.to(device) for weight in weights]
            with torch.set_grad_enabled(action is not Action.HOLD):
                out = layer(kind, recurrence, packed.input_ids[0], on_device, dtype).cpu()
            kept.append(out[micro_batch.targets.places])
            actual[micro_batch.targets.tokens] = kept[-1].detach()
        if action is not Action.KEEP:
            loss = kept.pop().sum()
            if backward and loss.requires_grad:
                loss.backward()

    assert ref.relative(actual, expected.detach()) < tolerance
    for weight, gradient in zip(weights, expected_gradients, strict=True):
        assert not backward or ref.relative(weight.grad, gradient) < tolerance


@pytest.mark.parametrize("budget", [8, 48, 160, 8192])
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", ["gated_delta", "state_space"])
def test_matches_one_row_at_a_time(kind, seed, budget):
    check(kind, seed, budget)
