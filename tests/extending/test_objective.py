"""An objective is one new file: examples/gspo.py."""

import dataclasses

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.measure import peak_bytes
from examples.gspo import Gspo
from rlpack import Actor, ChunkTable, Optimizer, Parallel
from rlpack.packing.cost import ALWAYS_SHARE
from rlpack.rl.losses import token_weights
from tests import ranks
from tests import reference as ref

BATCH = ref.batch(ref.random_tree(3, count=14))
CLIP = 0.03  # so that some samples are clipped and some are not


def reference(folder):
    """The paper's formula on unpacked samples: its inputs, the loss and the gradients."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    response = BATCH[2]
    log_probs = ref.log_probs(model, *BATCH)[0]
    generator = torch.Generator().manual_seed(0)
    old = log_probs.detach() + 0.2 * torch.randn(response.shape, generator=generator)
    advantages = torch.randn(len(response), generator=generator)

    counted = response.any(1)
    ratios = (((log_probs - old) * response).sum(1)[counted] / response.sum(1)[counted]).exp()
    clipped = ratios.clamp(1 - CLIP, 1 + CLIP)
    gains = torch.stack([ratios, clipped]) * advantages[counted]
    assert 0 < (gains[1] < gains[0]).sum() < len(ratios)
    loss = -gains.amin(0).mean()
    loss.backward()
    weights = token_weights(response, "sequence_mean")
    fields = {"weights": weights, "advantages": advantages, "old_log_probs": old}
    return fields, loss.detach(), ref.gradients(model)


def update(folder, parallel, fields):
    options = dict(recipe="none", max_tokens=112, head_chunks=ChunkTable([1], [7]))
    actor = Actor.from_pretrained(folder, parallel=parallel, **options)
    actor.packing = dataclasses.replace(actor.packing, cost=ALWAYS_SHARE)
    optimizer = Optimizer(actor, lr=0.0)
    out = actor.backward(*BATCH, Gspo(CLIP, CLIP), fields)
    return out.loss, optimizer.gradients()


@pytest.mark.parametrize(
    ("count", "axes"),
    [(1, {}), (2, {}), (2, dict(cp=2)), (2, dict(pp=2)), (4, dict(cp=2, pp=2)), (2, dict(tp=2))],
    ids=str,
)
def test_gspos_gradient_is_that_of_unpacked_samples(folders, count, axes):
    fields, loss, gradients = reference(folders())
    for actual_loss, actual in ranks.run(count, update, folders(), Parallel(**axes), fields):
        assert ref.relative(actual_loss, loss) < 1e-5
        ref.assert_same_gradients(actual, gradients)


def test_a_loss_over_whole_samples_keeps_the_memory_bound(folders):
    vocab = 20000
    folder = folders(vocab_size=vocab, hidden_size=16, num_hidden_layers=1)
    actor = Actor.from_pretrained(folder, head_chunks=ChunkTable([1], [64]))
    ids = torch.randint(vocab, (2, 1024))
    fields = {"weights": 1.0, "advantages": 1.0, "old_log_probs": -10.0}
    peak = peak_bytes(lambda: actor.backward(ids, None, None, Gspo(), fields))
    whole_logits = ids.numel() * vocab * 4
    assert peak < 0.15 * whole_logits
