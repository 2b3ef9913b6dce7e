"""`backward` gives a transformers model the unpacked gradient at any budget, under any wrapper."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

from rlpack.integrations.transformers import backward, check
from tests import ranks
from tests import reference as ref
from tests.actor.test_pieces import MeanRatio, arguments, assert_is_the_update, forest, sample_loss

CHECKPOINTING = {"plain": None, "checkpointed": False, "reentrant": True}


def load(folder, kind="plain"):
    model = AutoModelForCausalLM.from_pretrained(folder).train()
    if CHECKPOINTING[kind] is not None:
        model.gradient_checkpointing_enable({"use_reentrant": CHECKPOINTING[kind]})
    return model


@pytest.mark.parametrize("kind", CHECKPOINTING)
@pytest.mark.parametrize(
    ("family", "settings", "seed", "budget"),
    [
        ("llama", {}, 1, 16),
        ("llama", {}, 2, 64),
        ("qwen3_moe", {}, 1, 64),
        ("mistral", {"sliding_window": 20}, 1, 32),
        ("qwen3_5_text", {}, 2, 64),
    ],
)
def test_any_budget(folders, family, settings, seed, budget, kind):
    folder = folders(family, **settings)
    model = load(folder, kind)
    out = backward(model, *arguments(forest(seed)), max_tokens=budget)
    assert_is_the_update(out, ref.gradients(model), folder, forest(seed))


def embedded_rows(model):
    """A list that gains the rows of each call."""
    rows = []
    embedding = model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, ids: rows.append(ids[0].numel()))
    return rows


def test_no_call_of_the_model_exceeds_the_budget(folders):
    model = load(folders())
    check(model)
    rows = embedded_rows(model)
    backward(model, *arguments(forest(1)), max_tokens=24)
    assert max(rows) == 24


@pytest.mark.parametrize("kind", CHECKPOINTING)
def test_a_prompt_that_leaves_room_runs_once(folders, kind):
    prompt = [token % ref.VOCAB for token in range(150)]
    batch = ref.batch([prompt + [first] * 20 for first in range(12)])
    model = load(folders(), kind)
    check(model)
    rows = embedded_rows(model)
    out = backward(model, *arguments(batch), max_tokens=280)
    assert len(rows) == 3 and sum(rows) <= 150 + 12 * 20
    assert_is_the_update(out, ref.gradients(model), folders(), batch)


def test_a_loss_over_whole_samples(folders):
    batch = forest(2)
    expected = load(folders())
    log_probs = ref.log_probs(expected, *batch)[0]
    sum(
        sample_loss(row[keep > 0]) for row, keep in zip(log_probs, batch[2], strict=True)
    ).backward()

    model = load(folders())
    backward(model, *batch, MeanRatio(), max_tokens=24)
    ref.assert_same_gradients(ref.gradients(model), ref.gradients(expected))


def test_dropout_has_the_gradient_of_the_loss_that_it_reports(folders):
    model = load(folders(attention_dropout=0.3))
    batch = ref.batch([list(range(60))])
    weight = model.model.layers[0].self_attn.v_proj.weight

    def loss():
        torch.manual_seed(0)
        return backward(model, *arguments(batch), max_tokens=16).loss

    loss()  # runs the check
    model.zero_grad()
    loss()
    slope = weight.grad.norm()
    step = 1e-2 * weight.grad / slope
    weight.data += step
    above = loss()
    weight.data -= 2 * step
    assert float(above - loss()) / 2e-2 == pytest.approx(float(slope), rel=1e-2)


RANK_BATCHES = [forest(1), ref.batch([[5, 6, 7, 8, 9]], seed=1)]


def wrapped_gradients(folder):
    batch = RANK_BATCHES[dist.get_rank()]
    replica = load(folder)
    backward(DistributedDataParallel(replica), *arguments(batch), max_tokens=32)

    sharded = load(folder, "checkpointed")
    mesh = dist.init_device_mesh("cpu", (2,))
    for module in *sharded.model.layers, sharded:
        fully_shard(module, mesh=mesh)
    backward(sharded, *arguments(batch), max_tokens=32)
    whole = {name: shard.full_tensor() for name, shard in ref.gradients(sharded).items()}
    return ref.gradients(replica), whole


def test_ranks_whose_trees_differ_average_their_gradients(folders):
    first, second = (ref.update(folders(), *batch)[2] for batch in RANK_BATCHES)
    expected = {name: (first[name] + second[name]) / 2 for name in first}
    for results in ranks.run(2, wrapped_gradients, folders()):
        for gradients in results:
            ref.assert_same_gradients(gradients, expected)
