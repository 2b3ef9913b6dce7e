"""Steps compute every wanted row, within the budget, whatever the tree."""

import random
from dataclasses import replace

import numpy as np
import pytest

from rlpack import Cost, Spec
from rlpack.errors import InputError
from rlpack.packing.batch import Batch
from rlpack.packing.cost import ALWAYS_SHARE
from rlpack.packing.pieces import Action
from rlpack.packing.schedule import Packing
from tests import reference as ref

QWEN3_8B = Cost.of(hidden=4096, ffn=12288, heads=32, kv_heads=8, head_dim=128)
SMALL_DEVICE = replace(ALWAYS_SHARE, enough=24)


def scheduled(samples, packing, dp=1, training=True):
    lengths = np.array([len(sample) for sample in samples])
    batch = Batch(np.array([token for s in samples for token in s], np.int64), lengths, packing)
    wanted = np.concatenate([np.arange(length) > 0 for length in lengths])
    return batch.schedule(wanted, dp, training)


def group(prompt, responses, seed=0):
    """Samples with one prompt, which differ from their first response token on."""
    rng = np.random.default_rng(seed)
    head = rng.integers(1000, size=prompt).tolist()
    return [[*head, 1000 + i, *rng.integers(1000, size=n - 1)] for i, n in enumerate(responses)]


def most_live_rows(steps, packing):
    kept = most = 0
    for action, piece, _ in steps:
        rows = packing.rows(piece)
        if action is Action.RELEASE:
            kept -= rows
            continue
        most = max(most, kept + rows)
        if action is Action.KEEP:
            kept += rows
    assert kept == 0
    return most


@pytest.mark.parametrize("seed", range(150))
def test_each_position_is_computed_below_its_prefix_and_within_the_budget(seed):
    rng = random.Random(seed)
    samples = ref.random_tree(seed, count=rng.randint(1, 20), step=rng.choice([3, 24, 100]))
    spec = Spec(recipe=rng.choice(["none", "delayed"]), cp=rng.choice([1, 2]))
    packing = Packing(
        spec=spec,
        max_tokens=rng.choice([32, 48, 64, 128, 400]),
        cost=rng.choice([ALWAYS_SHARE, SMALL_DEVICE, QWEN3_8B.on_device(True, spec.cp)]),
        pipelined=rng.random() < 0.3,
        lockstep=rng.random() < 0.3,
    )
    made = scheduled(samples, packing, dp=rng.choice([1, 2, 3]))

    done = [0] * len(samples)
    for numbers, steps in zip(made.samples, made.steps, strict=True):
        assert most_live_rows(steps, packing) <= packing.max_tokens * spec.cp
        waiting = []
        for step in (step for step in steps if not step.is_dummy):
            action, piece, depth = step
            if action.resumes:
                assert waiting.pop() is piece
                continue
            assert depth == len(waiting)
            for sample, start, length in zip(
                numbers[piece.samples], piece.starts, piece.lengths, strict=True
            ):
                assert start == done[sample]
                done[sample] += length
            if action.waits:
                waiting.append(piece)
        assert not waiting
    assert done == [max(len(sample) - 1, 0) for sample in samples]

    actions = {step.action for steps in made.steps for step in steps}
    if packing.pipelined or packing.lockstep:
        assert Action.KEEP not in actions
    if packing.lockstep:
        holds = {tuple(step.action is Action.HOLD for step in steps) for steps in made.steps}
        assert len(holds) == 1


@pytest.mark.parametrize("budget", [1152, 1280, 2048, 4096])
def test_a_long_prompt_is_stored_once_at_any_budget(budget):
    samples = group(1000, [100] * 16)
    made = scheduled(samples, Packing(spec=Spec(recipe="none"), max_tokens=budget))
    assert made.summary.stored == 999 + 16 * 100


def test_a_tree_comes_down_to_enough_rows_at_its_forks_and_repeats_none():
    samples = group(500, [3000, *[400] * 15])
    packing = Packing(spec=Spec(recipe="none"), cost=Cost(enough=2048))
    made = scheduled(samples, replace(packing, max_tokens=16384))
    assert made.summary.stored == 499 + 3000 + 15 * 400
    assert sorted(made.summary.rows[0]) == [499, 2000, 2000, 2000, 3000]


def test_a_short_prefix_does_not_take_long_samples_off_the_plain_kernel():
    samples = group(3, [4000] * 8)
    for cp in 1, 8:
        packing = Packing(spec=Spec(cp=cp), cost=QWEN3_8B.on_device(True, cp), max_tokens=16384)
        (steps,) = scheduled(samples, packing).steps
        assert not any(step.piece.common.any() or step.piece.starts.any() for step in steps)


def test_reasoning_traces_keep_the_plain_kernel_but_long_prompts_are_shared():
    packing = Packing(cost=QWEN3_8B.on_device(True, cp=4), spec=Spec(cp=4), max_tokens=8192)
    (steps,) = scheduled(group(150, [14000] * 8), packing).steps
    assert not any(step.piece.common.any() for step in steps)
    documents = scheduled(group(16000, [500] * 8), packing)
    assert documents.summary.stored == 15999 + 8 * 500


def test_a_budget_below_one_block_and_an_oversize_rectangle_are_refused():
    with pytest.raises(InputError, match="max_tokens"):
        scheduled(group(10, [5]), Packing(max_tokens=64))
    with pytest.raises(InputError, match="max_tokens"):
        scheduled(group(300, [5]), replace(Packing(max_tokens=128), layout="bshd"))
