"""Bring one rank's micro-batches to the number that all ranks run, and even them out."""

import heapq
from itertools import pairwise

import numpy as np

from rlpack.packing.arrays import Ints, boundaries
from rlpack.packing.balance import Bin, tighten
from rlpack.packing.planning.cutting import cut_thd
from rlpack.packing.planning.samples import Members, Samples

FEW_BATCHES = 8
"""Best fit packs many micro-batches well. Up to this many are worth another look."""
EVEN_LIMITS = (1, 1.03, 1.06, 1.12)
"""The row limits at which to try an even cut, as multiples of the mean micro-batch."""
EVEN_ROWS = 1.005
"""An even cut is preferred up to this ratio of total rows."""


def level(samples: Samples, share: Ints, batches: list[Members], count: int) -> list[Members]:
    """Turn the micro-batches of a rank's share into exactly `count`, which is no fewer."""
    batches = _split(samples, batches, count)
    if samples.layout == "thd" and 1 < count <= FEW_BATCHES:
        batches = _evened(samples, share, batches)
        batches = _tightened(samples, batches)
    return batches


def _split(samples: Samples, batches: list[Members], count: int) -> list[Members]:
    """Reach `count` by halving those with the most samples, and with dummies once none splits."""
    heap = [(-len(batch), batch) for batch in batches]
    heapq.heapify(heap)
    done: list[Members] = []
    while heap and len(heap) + len(done) < count:
        _, batch = heapq.heappop(heap)
        halves = _halves(samples, batch)
        if halves is None:
            done.append(batch)
            continue
        for half in halves:
            heapq.heappush(heap, (-len(half), half))
    done += sorted(batch for _, batch in heap)
    dummies: list[Members] = [[] for _ in range(count - len(done))]
    return done + dummies


def _halves(samples: Samples, batch: Members) -> tuple[Members, Members] | None:
    """Cut where the least is shared and, among such places, nearest the middle."""
    off_centre = np.abs(np.arange(len(batch)) - len(batch) / 2)
    best_first = np.lexsort((off_centre, samples.shared(batch)))  # the last key counts most
    for cut in best_first.tolist():
        if cut == 0:
            continue
        left, right = batch[:cut], batch[cut:]
        # In BSHD fewer samples can need more rows, because they are aligned more coarsely.
        if max(samples.rows(left), samples.rows(right)) <= samples.limit:
            return left, right
    return None


def _evened(samples: Samples, share: Ints, batches: list[Members]) -> list[Members]:
    """As many micro-batches of about one size, for a lower peak, if that adds hardly any rows."""
    count = len(batches)
    rows = [samples.rows(batch) for batch in batches]
    lowest_peak = max(sum(rows) / count, samples.least_limit(share))
    limits = {samples.spec.total(int(lowest_peak * slack)) for slack in EVEN_LIMITS}
    for limit in sorted(limits):
        if limit >= max(rows):
            break
        even = _split(samples, cut_thd(samples, share, limit), count)
        if len(even) == count and samples.total_rows(even) <= EVEN_ROWS * sum(rows):
            return even
    return batches


def _tightened(samples: Samples, batches: list[Members]) -> list[Members]:
    """The micro-batches with families traded between them, so that their ends need less padding."""
    bins = [_families(samples, batch) for batch in batches]
    capacity = samples.limit
    if samples.cost.enough:  # the micro-batches were kept small on purpose
        capacity = max(samples.rows(batch) for batch in batches)
    tighten(bins, samples.spec.total, capacity)
    return [sorted(sample for _, family in families for sample in family) for families in bins]


def _families(samples: Samples, batch: Members) -> Bin:
    """The rows and the members of each family in a micro-batch."""
    common = samples.shared(batch)
    slots = samples.spec.slots(samples.lengths[batch] - common)
    rows_before = boundaries(slots).tolist()
    family_starts = np.flatnonzero(common == 0).tolist()
    return [
        (rows_before[end] - rows_before[start], batch[start:end])
        for start, end in pairwise([*family_starts, len(batch)])
    ]
