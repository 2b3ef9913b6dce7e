"""Cut one rank's samples into micro-batches that fit the row limit."""

from bisect import bisect_right
from itertools import accumulate, pairwise

import numpy as np

from rlpack.packing.arrays import Ints, boundaries
from rlpack.packing.balance import best_fit
from rlpack.packing.planning.samples import Members, Samples, cut_ranges

SMALLER_BATCH_ROWS = 1.02
"""Micro-batches of `Cost.enough` rows are preferred to full ones up to this ratio of total rows."""
UNUSED_ROW_COST = 0.05
"""What a row left free in a piece costs, beside one stored again. Another piece may yet fill it."""
LAUNCH_SHARE = 1 / 8
"""What starting a BSHD micro-batch costs, as a share of the rows of a full one."""
COUNT_LOOKAHEAD = 64
"""The search for a BSHD sample count gives up this far past twice the best so far."""


def cut(samples: Samples, share: Ints) -> list[Members]:
    """The micro-batches of one rank's share."""
    if samples.layout == "bshd":
        return _cut_bshd(samples, share)
    full = cut_thd(samples, share, samples.limit)
    if samples.cost.enough is None or not full:
        return full

    # Once the device is busy a larger micro-batch only takes memory, unless it saves rows.
    modest_limit = max(samples.cost.enough * samples.spec.cp, samples.least_limit(share))
    if modest_limit >= samples.limit:
        return full
    smaller = cut_thd(samples, share, modest_limit)
    if samples.total_rows(smaller) <= SMALLER_BATCH_ROWS * samples.total_rows(full):
        return smaller
    return full


def cut_thd(samples: Samples, share: Ints, limit: int) -> list[Members]:
    """Keep families whole, cut those over `limit` at a weak link, and put the pieces in bins."""
    # The most rows of slots that still fit the limit once they are padded.
    capacity = bisect_right(range(limit + 1), limit, key=samples.spec.total) - 1
    pieces = _Pieces(samples, share, capacity)
    edges = pieces.edges()
    places = share.tolist()
    members = [places[start:end] for start, end in pairwise(edges.tolist())]

    batches = []
    for chosen in best_fit(pieces.sizes(edges), capacity):
        # In the tree's order, pieces of one family that meet in a bin share their prefix again.
        batches.append([sample for piece in sorted(chosen) for sample in members[piece]])
    return batches


class _Pieces:
    """Ranges of a share that each fit a micro-batch. A piece's first sample is stored whole."""

    def __init__(self, samples: Samples, share: Ints, capacity: int) -> None:
        lengths = samples.lengths[share]
        self.capacity = capacity
        self.common = samples.shared(share)
        self.rows_alone = samples.spec.slots(lengths)
        self.rows_before = boundaries(samples.spec.slots(lengths - self.common))

    def edges(self) -> Ints:
        """Where the pieces begin, then the share's end."""
        family_starts = np.flatnonzero(self.common == 0)
        edges = np.append(family_starts, len(self.common))
        oversize = np.flatnonzero(self.sizes(edges) > self.capacity)
        if len(oversize) == 0:
            return edges
        inner_edges = [self._cut_family(edges[i], edges[i + 1]) for i in oversize]
        return np.unique(np.concatenate([edges, *inner_edges]))

    def sizes(self, edges: Ints) -> Ints:
        """The rows of each piece between these edges."""
        starts, ends = edges[:-1], edges[1:]
        return self.rows_alone[starts] + self.rows_before[ends] - self.rows_before[starts + 1]

    def _cut_family(self, first: int, stop: int) -> list[int]:
        return cut_ranges(first, stop, lambda start: self._end_of_piece(start, stop))

    def _end_of_piece(self, start: int, family_stop: int) -> int:
        rows_before = self.rows_before
        room = self.capacity - self.rows_alone[start]
        end = int(rows_before.searchsorted(rows_before[start + 1] + room, "right")) - 1
        if end >= family_stop:
            return family_stop
        candidates = slice(end, start, -1)  # latest first, so that a tie keeps the piece full
        stored_again = self.common[candidates]
        left_unused = rows_before[end] - rows_before[candidates]
        return end - int((stored_again + UNUSED_ROW_COST * left_unused).argmin())


def _cut_bshd(samples: Samples, share: Ints) -> list[Members]:
    """Longest first, take the number of samples whose aligned width wastes least."""
    longest_first = share[np.argsort(-samples.lengths[share], kind="stable")]
    lengths = samples.lengths[longest_first].tolist()
    tokens_before = [0, *accumulate(lengths)]
    # Without a price on each micro-batch, single samples would always waste least.
    launch_rows = LAUNCH_SHARE * min(samples.limit, tokens_before[-1]) + 1

    def end_from(start: int) -> int:
        longest = lengths[start]
        most = min(len(lengths) - start, samples.limit // max(longest, 1))
        best_count = 0
        best_fill = -1.0
        for count in range(1, most + 1):
            # Rows do not grow steadily with the count, which also decides the alignment.
            rows = count * samples.spec.width(longest, count)
            if rows <= samples.limit:
                tokens = tokens_before[start + count] - tokens_before[start]
                fill = tokens / (rows + launch_rows)
                if fill >= best_fill:
                    best_count = count
                    best_fill = fill
            if count > 2 * best_count + COUNT_LOOKAHEAD:
                break
        return start + best_count

    places = longest_first.tolist()
    edges = cut_ranges(0, len(places), end_from)
    return [places[start:end] for start, end in pairwise(edges)]
