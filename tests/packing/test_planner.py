import random

import numpy as np
import pytest
import torch

from rlpack import Cost, Spec, plan, prefix_tree, preprocess_bshd, preprocess_thd
from rlpack.packing.cost import ALWAYS_SHARE
from tests import reference

NONE = Spec(recipe="none")


def checked(
    ids, mask, spec, max_tokens, dp=1, layout="thd", multiple_of=1, share=False, enough=None
):
    """A plan, after packing each of its micro-batches to assert the planner's invariants."""
    samples = prefix_tree(ids, mask, share) if share else mask.sum(1)
    made = plan(
        samples, spec, max_tokens, dp, layout, multiple_of=multiple_of, cost=Cost(enough=enough)
    )
    assert made == plan(
        samples, spec, max_tokens, dp, layout, multiple_of=multiple_of, cost=Cost(enough=enough)
    )
    flat = [i for rank in made.ranks for batch in rank for i in batch]
    assert made.restore(torch.tensor(flat)).tolist() == list(range(len(ids)))
    (count,) = {len(rank) for rank in made.ranks}
    assert len(made.ranks) == dp and count > 0 and count % multiple_of == 0
    for rank, rows in zip(made.ranks, made.rows, strict=True):
        for batch, planned in zip(rank, rows, strict=True):
            args = ids[batch], mask[batch], spec
            packed = (
                preprocess_thd(*args, share_prefix=share)
                if layout == "thd"
                else preprocess_bshd(*args)
            )
            assert packed.input_ids.numel() <= planned // spec.cp <= max_tokens
    return made


def of_lengths(lengths):
    mask = torch.arange(max(lengths, default=0)) < torch.tensor(lengths)[:, None]
    return mask.long(), mask


def test_samples_that_never_pair_up():
    assert len(checked(*of_lengths([7] * 8), NONE, 8).ranks[0]) == 8


@pytest.mark.parametrize("layout", ["thd", "bshd"])
def test_padding_counts_against_the_budget(layout):
    with pytest.raises(
        ValueError, match=r"sample 1 of length 1000 occupies 1024 .* max_tokens=1024 would fit"
    ):
        plan([5, 1000], Spec(), 1000, layout=layout)
    assert plan([1000], Spec(), 1024, layout=layout).rows == [[1024]]


def test_ranks_are_levelled_with_a_dummy():
    made = checked(*of_lengths([6] * 5), NONE, 8, dp=2)
    assert sorted(len(batch) for rank in made.ranks for batch in rank) == [0, 1, 1, 1, 1, 1]


def test_an_interleaved_pipeline_rounds_up():
    assert len(checked(*of_lengths([6] * 5), NONE, 8, multiple_of=4).ranks[0]) == 8


def test_bshd_avoids_a_row_count_that_widens_the_batch():
    made = checked(*of_lengths([100] * 7), Spec(tp=2, sequence_parallel=True), 1792, layout="bshd")
    assert sum(made.rows[0]) <= 1024


@pytest.mark.parametrize("seed", range(60))
def test_invariants_on_random_batches(seed):
    rng = random.Random(seed)
    spec = Spec(
        recipe=rng.choice(["none", "tensorwise", "blockwise"]),
        tp=rng.choice([1, 2]),
        cp=rng.choice([1, 2]),
        sequence_parallel=True,
        buckets=rng.choice([(), (96, 200)]),
    )
    ids, mask, _ = reference.batch(reference.random_tree(seed, count=rng.randint(1, 60)))
    least = spec.width(int(mask.sum(1).max()), 1) // spec.cp
    layout, share = rng.choice(
        [("bshd", False), ("thd", False), ("thd", ALWAYS_SHARE), ("thd", Cost())]
    )
    budget, enough = least + rng.choice([0, 50, 700]), rng.choice([None, 1, 128])
    checked(ids, mask, spec, budget, rng.randint(1, 5), layout, rng.choice([1, 4]), share, enough)


def test_no_samples():
    assert plan([], dp=2).ranks == [[[]], [[]]]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("count", [64, 1024])
def test_padding_and_balance_on_log_normal_lengths(count, seed):
    lengths = np.random.default_rng(seed).lognormal(8.1, 0.6, count).astype(int).clip(1, 16000)
    made = plan(lengths, Spec(tp=2, cp=2, sequence_parallel=True), 8192, dp=8)
    costs = [
        sum(n + n * n / 24576 for batch in rank for n in lengths[batch]) for rank in made.ranks
    ]
    assert max(costs) <= 1.02 * np.mean(costs) and made.padding <= 0.02


def groups(count, system, prompt, response, size):
    torch.manual_seed(0)
    parts = [(1, system), (count, prompt), (count * size, response)]
    ids = torch.cat(
        [torch.randint(9999, p).repeat_interleave(count * size // p[0], 0) for p in parts], 1
    )
    return ids[torch.randperm(len(ids))]


def test_relatives_stay_together():
    ids = groups(16, 0, 300, 50, 4)
    made = checked(ids, torch.ones_like(ids), Spec(), 1024, dp=4, share=Cost())
    assert made.stored == 16 * (300 + 4 * 50) and made.imbalance < 1.01


@pytest.mark.parametrize(("system", "rows"), [(0, [2000] * 4), (500, [8500])])
def test_a_micro_batch_outgrows_the_device_only_to_save_rows(system, rows):
    ids = groups(16, system, 300, 50, 4)
    assert checked(ids, torch.ones_like(ids), NONE, 10000, share=Cost(), enough=2048).rows == [rows]


def test_an_oversize_tree_is_split_between_its_groups():
    ids = groups(16, 200, 100, 50, 4)
    made = checked(ids, torch.ones_like(ids), NONE, 1500, dp=2, share=Cost())
    assert made.stored == 4 * 200 + 16 * (100 + 4 * 50) and made.imbalance < 1.01


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lengths": [1, -2]}, "lengths"),
        ({"lengths": [1.5]}, "lengths"),
        ({"dp": 0}, "dp"),
        ({"layout": "x"}, "layout"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        plan(**{"lengths": [1]} | arguments)
