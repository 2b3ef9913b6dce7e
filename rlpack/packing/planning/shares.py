"""Divide the samples among data-parallel ranks, so that the slowest rank has little work."""

import numpy as np

from rlpack.packing.arrays import Floats, Ints, boundaries
from rlpack.packing.balance import CLOSE_ENOUGH, balance
from rlpack.packing.planning.samples import Samples, cut_ranges

CEILING_PRECISION = 1.0005
"""The search for the lowest ceiling on a rank's work stops at this ratio between its bounds."""


def divide(samples: Samples, dp: int) -> list[Ints]:
    """Each rank's samples, ascending: whole families if they balance, else the better division."""
    # What each sample adds to the work of a rank that also has the sample before it.
    added = samples.cost(samples.lengths) - samples.cost(samples.common)

    by_family = _shares(_ranks_by_family(samples, added, dp), dp)
    if dp == 1 or not samples.common.any():
        return by_family
    slowest = _slowest(samples, by_family)
    if slowest <= CLOSE_ENOUGH * added.sum() / dp:
        return by_family

    by_range = _shares(_ranks_by_range(samples, added, dp), dp)
    return by_range if _slowest(samples, by_range) < slowest else by_family


def _ranks_by_family(samples: Samples, added: Floats, dp: int) -> Ints:
    """[B]: a rank for each sample that keeps families whole, so no prefix is computed twice."""
    family = np.cumsum(samples.common == 0) - 1
    family_costs = np.bincount(family, weights=added).astype(float)
    return balance(family_costs, dp)[family]


def _ranks_by_range(samples: Samples, added: Floats, dp: int) -> Ints:
    """[B]: a rank for each sample, in consecutive ranges under the lowest ceiling on their work."""
    work_before = np.append(0, added.cumsum())
    # A range that begins inside a family computes its first sample's prefix again.
    prefix_work = samples.cost(samples.common)

    def edges_under(ceiling: float) -> list[int]:
        def end_from(start: int) -> int:
            work_at_end = work_before[start] + ceiling - prefix_work[start]
            end = int(work_before.searchsorted(work_at_end)) - 1
            return max(start + 1, end)

        return cut_ranges(0, len(added), end_from)

    low = work_before[-1] / dp
    high = work_before[-1] + 1
    while high > CEILING_PRECISION * low:
        middle = (low + high) / 2
        ranks_needed = len(edges_under(middle)) - 1
        if ranks_needed <= dp:
            high = middle
        else:
            low = middle
    sizes = np.diff(edges_under(high))
    return np.arange(len(sizes)).repeat(sizes)


def _shares(ranks: Ints, dp: int) -> list[Ints]:
    """Each rank's samples, from each sample's rank."""
    by_rank = np.argsort(ranks, kind="stable")
    edges = boundaries(np.bincount(ranks, minlength=dp))
    return np.split(by_rank, edges[1:-1])


def _slowest(samples: Samples, shares: list[Ints]) -> float:
    """The work of the rank that has the most."""
    work = []
    for share in shares:
        added = samples.cost(samples.lengths[share]) - samples.cost(samples.shared(share))
        work.append(added.sum())
    return max(work)
