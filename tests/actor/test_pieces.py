"""Any budget gives the unpacked update, and memory follows the budget."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AutoModelForCausalLM

from rlpack import Actor, Critic, Parallel, SampleObjective, Terms
from rlpack.packing.pieces import Action
from tests import ranks
from tests import reference as ref
from tests.actor.test_parallel import LAYOUT_CASES, LAYOUTS, trainable


def forest(seed):
    """A prompt with many responses, which is kept. Odd seeds add a deep tree, which is held."""
    rng = random.Random(seed)
    prompt = [rng.randrange(ref.VOCAB) for _ in range(rng.randint(20, 45))]
    responses = [[rng.randrange(ref.VOCAB) for _ in range(rng.randint(1, 16))] for _ in range(14)]
    samples = [prompt + response for response in responses]
    samples += ref.random_tree(seed, count=8) if seed % 2 else []
    return ref.batch(samples, seed)


def arguments(batch):
    return *batch, ref.token_loss, {"advantage": ref.advantages(batch[0])}


def assert_is_the_update(out, gradients, folder, batch):
    loss, expected, expected_gradients = ref.update(folder, *batch)
    assert float(out.loss) == pytest.approx(float(loss), rel=1e-5, abs=1e-5)
    assert ref.relative(torch.stack(out[1:]), expected) < 1e-5
    ref.assert_same_gradients(gradients, expected_gradients)


@pytest.mark.parametrize("seed", range(12))
def test_random_trees_and_budgets(folders, seed):
    rng = random.Random(seed)
    folder = folders(rng.choice(["llama", "qwen3", "qwen3_moe"]))
    options = dict(max_tokens=rng.choice([16, 32, 64, 96]), recompute=seed % 3 == 0)
    actor, optimizer = trainable(Actor, folder, Parallel(), recipe="none", **options)
    batch = forest(seed)
    out = actor.backward(*arguments(batch))
    assert_is_the_update(out, optimizer.gradients(), folder, batch)

    with torch.no_grad():
        assert torch.allclose(actor.log_probs(*batch).log_probs, out.log_probs, atol=1e-5)

    optimizer.zero_grad()
    ref.token_loss(*actor.log_probs(*batch), ref.advantages(batch[0])).sum().backward()
    assert_is_the_update(out, optimizer.gradients(), folder, batch)


def test_those_batches_take_every_kind_of_step(folders, monkeypatch):
    from rlpack.actor.passes import Pass

    actions = set()
    construct = Pass.__init__

    def recording(self, models, work, *others):
        actions.update(step.action for step in work.steps)
        construct(self, models, work, *others)

    monkeypatch.setattr(Pass, "__init__", recording)
    for seed, budget, _ in PARALLEL_CASES:
        actor, _ = trainable(Actor, folders(), Parallel(), recipe="none", max_tokens=budget)
        actor.backward(*arguments(forest(seed)))
    assert actions == set(Action)


def test_a_gradient_for_one_weight_leaves_nothing_behind(folders):
    actor, optimizer = trainable(Actor, folders(), Parallel(), recipe="none", max_tokens=32)
    batch = forest(1)
    loss = ref.token_loss(*actor.log_probs(*batch), ref.advantages(batch[0])).sum()
    weight = actor.model.decoder.layers[-1].self_attention.linear_qkv.weight
    torch.autograd.grad(loss, weight, retain_graph=True)
    loss.backward()
    ref.assert_same_gradients(optimizer.gradients(), ref.update(folders(), *batch)[2])


def last_layer_rows(folder, **options):
    actor = Actor.from_pretrained(folder, **options)
    rows = []
    actor.model.decoder.layers[-1].mlp.register_forward_pre_hook(
        lambda _, x: rows.append(len(x[0]))
    )
    actor.log_probs(torch.ones(1, 257, dtype=torch.long), None, torch.arange(257)[None] > 216)
    return rows


def last_layer_rows_on_two_ranks(folder):
    return last_layer_rows(folder, parallel=Parallel(cp=2))


def test_the_last_layer_skips_the_prompt_unless_shapes_must_agree(folders):
    assert last_layer_rows(folders()) == [40]
    assert last_layer_rows(folders(), buckets=(512,)) == [512]
    assert ranks.run(2, last_layer_rows_on_two_ranks, folders()) == [[128], [128]]


PARALLEL_CASES = [
    (1, 32, False),
    (2, 64, True),
    (3, 64, True),
    (4, 64, False),
]  # seed, budget, recompute


def value_loss(values, target):
    return (values - target) ** 2


def critic_update(folder, parallel, **options):
    critic, optimizer = trainable(Critic, folder, parallel, recipe="none", **options)
    batch = forest(3)
    out = critic.backward(*batch, value_loss, {"target": ref.advantages(batch[0])})
    return out[1], optimizer.gradients()


def updates(folder, parallel):
    results = []
    for seed, budget, recompute in PARALLEL_CASES:
        options = dict(recipe="none", max_tokens=budget // parallel.cp, recompute=recompute)
        actor, optimizer = trainable(Actor, folder, parallel, **options)
        out = actor.backward(*arguments(forest(seed)))
        with torch.no_grad():
            forward_only = actor.log_probs(*forest(seed)).log_probs
        assert torch.allclose(forward_only, out.log_probs, atol=1e-5)
        results.append((out, optimizer.gradients()))
    return results, critic_update(folder, parallel, max_tokens=32)


@pytest.mark.parametrize("name", LAYOUT_CASES)
def test_under_each_parallel_axis(folders, name):
    count, parallel = LAYOUTS[name]
    folder = folders("qwen3_moe" if "ep" in name or "moe" in name else "qwen3")
    results, (values, gradients) = ranks.run(count, updates, folder, Parallel(**parallel))[-1]
    for (seed, *_), (out, actual) in zip(PARALLEL_CASES, results, strict=True):
        assert_is_the_update(out, actual, folder, forest(seed))

    expected_values, expected = critic_update(folder, Parallel(), layout="bshd")
    assert ref.relative(values, expected_values) < 1e-5
    ref.assert_same_gradients(gradients, expected)


@pytest.mark.parametrize("seed", [1, 2])
def test_the_router_loss_counts_a_waiting_row_once(folders, seed):
    folder = folders("qwen3_moe")
    batch = forest(seed)
    _, _, expected = ref.update(folder, *batch)
    _, of_router = ref.router_loss(folder, *batch[:2])
    expected = {name: expected[name] + 30 * of_router[name] for name in expected}
    for budget in 32, 64:
        actor, optimizer = trainable(Actor, folder, Parallel(), recipe="none", max_tokens=budget)
        actor.backward(*arguments(batch), router_loss=30.0)
        ref.assert_same_gradients(optimizer.gradients(), expected)


def sample_loss(log_probs):
    return (log_probs.mean() / 4).exp() if len(log_probs) else log_probs.sum()


class MeanRatio(SampleObjective):
    def evaluate(self, log_probs, entropy):
        return Terms(sample_loss(log_probs))


def test_a_loss_over_whole_samples_that_pieces_split(folders):
    ids, mask, response = batch = forest(2)
    model = AutoModelForCausalLM.from_pretrained(folders())
    log_probs = ref.log_probs(model, *batch)[0]
    sum(
        sample_loss(row[keep > 0]) for row, keep in zip(log_probs, response, strict=True)
    ).backward()

    actor, optimizer = trainable(Actor, folders(), Parallel(), recipe="none", max_tokens=32)
    actor.backward(ids, mask, response, MeanRatio())
    ref.assert_same_gradients(optimizer.gradients(), ref.gradients(model))


def test_fp8_in_pieces_is_as_close_as_in_one(folders):
    folder = folders(hidden_size=128, intermediate_size=256, head_dim=32, num_hidden_layers=2)
    batch = ref.batch(ref.random_tree(1, count=6, step=90))
    _, _, exact = ref.update(folder, *batch)
    exact = torch.cat([exact[name].flatten() for name in sorted(exact)])
    errors = []
    for budget in 128, 8192:
        actor, optimizer = trainable(Actor, folder, Parallel(), fp8="blockwise", max_tokens=budget)
        actor.backward(*arguments(batch))
        found = optimizer.gradients()
        errors.append(ref.relative(torch.cat([found[n].flatten() for n in sorted(found)]), exact))
    assert 0 < errors[0] < 1.3 * errors[1]


class PeakBytes(TorchDispatchMode):
    """The most bytes alive at once among the tensors that are made within it."""

    def __init__(self):
        super().__init__()
        self.alive = WeakIdKeyDictionary()
        self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        given = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        for storage in (x.untyped_storage() for x in tree_leaves(out) if torch.is_tensor(x)):
            if id(storage) not in given:
                self.alive[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self.alive.values()))
        return out


def test_a_sample_of_sixteen_budgets_takes_the_memory_of_two(folders):
    budget = 64
    folder = folders(intermediate_size=256, max_position_embeddings=2048)
    actor, _ = trainable(Actor, folder, Parallel(), recipe="none", max_tokens=budget)

    def peak(tokens):
        ids = torch.randint(ref.VOCAB, (1, tokens + 1), generator=torch.Generator().manual_seed(0))
        with PeakBytes() as memory:
            actor.backward(ids, None, None, lambda log_probs, entropy: log_probs)
        return memory.peak

    peak(budget)  # makes the gradients' buffer
    layers, key_width, fp32 = 4, 32, 4
    keys_and_values = 16 * budget * layers * 2 * key_width * fp32
    with_gradients = 2 * keys_and_values
    assert peak(16 * budget) - with_gradients <= 2 * peak(budget)


def saved_key_rows(folder):
    """The most rows of any keys that wait for the backward pass, and this rank's own rows."""
    actor = Actor.from_pretrained(folder, parallel=Parallel(cp=2), recipe="none")
    gathered = []
    core = actor.model.decoder.layers[0].self_attention.core_attention
    with PeakBytes() as memory:

        def note(*_):
            gathered.extend(memory.alive.values())

        core.register_forward_pre_hook(lambda *_: memory.alive.clear())
        core.register_forward_hook(note)
        actor.backward(torch.ones(1, 257, dtype=torch.long), None, None, lambda lp, entropy: lp)
    return gathered


def test_context_parallelism_keeps_only_this_ranks_keys(folders):
    all_keys = 256 * 3 * 16 * 4  # rows, heads, width and bytes, which nothing else comes to
    folder = folders(num_attention_heads=3, num_key_value_heads=3, hidden_size=48)
    for sizes in ranks.run(2, saved_key_rows, folder):
        assert all_keys // 2 in sizes and all_keys not in sizes
