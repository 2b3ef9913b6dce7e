"""Parts of equal size, on random trees."""

import random

import numpy as np
import pytest

from rlpack.packing.cost import ALWAYS_SHARE
from rlpack.packing.planning.cells import equal_parts
from rlpack.packing.prefix import PrefixTree
from tests import reference as ref


def divided(samples, parts):
    lengths = np.array([len(sample) for sample in samples])
    ids = np.array([token for sample in samples for token in sample], np.int64)
    return equal_parts(PrefixTree.of(ids, lengths, ALWAYS_SHARE), parts, ALWAYS_SHARE)


def distinct_tokens(samples):
    return len({tuple(sample[:end]) for sample in samples for end in range(1, len(sample) + 1)})


@pytest.mark.parametrize("seed", range(30))
def test_every_sample_is_in_one_part_of_the_right_size(seed):
    rng = random.Random(seed)
    parts = rng.randint(1, 6)
    size = rng.randint(1, 8)
    samples = ref.random_tree(seed, count=parts * size - 1)
    cells = divided(samples, parts)
    assert [len(cell) for cell in cells] == [size] * parts
    assert sorted(np.concatenate(cells)) == list(range(len(samples)))


def test_samples_without_rows_alone_are_divided_too():
    assert [len(cell) for cell in divided([[]] * 6, 3)] == [2, 2, 2]


@pytest.mark.parametrize("seed", range(5))
def test_groups_stay_whole_and_the_parts_come_out_even(seed):
    rng = random.Random(seed)
    samples = []
    for group in range(32):
        prompt = [group] * rng.randint(100, 140)
        samples += [prompt + [99 + response] * rng.randint(1, 60) for response in range(4)]
    samples += [[]] * 32
    rng.shuffle(samples)
    loads = [distinct_tokens([samples[i] for i in cell]) for cell in divided(samples, 4)]
    assert sum(loads) == distinct_tokens(samples)
    assert max(loads) < 1.03 * np.mean(loads)


def test_one_group_is_split_where_there_are_more_parts_than_groups():
    samples = [[0] * 50 + [response] * 50 for response in range(1, 9)] + [[]] * 24
    loads = [distinct_tokens([samples[i] for i in cell]) for cell in divided(samples, 4)]
    assert loads == [150] * 4
