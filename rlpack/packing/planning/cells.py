"""Divide samples into parts of one size and about one cost, without tearing trees apart.

A framework gives every rank the same number of samples, so its batch can only be reordered. The
parts start as ranges of the depth-first order. The heaviest part then trades a subtree with a
lighter one, for as long as that helps. Samples without rows fill what room is left.
"""

from typing import NamedTuple

import numpy as np

from rlpack.packing.arrays import Floats, Ints
from rlpack.packing.cost import Cost
from rlpack.packing.pieces import Piece
from rlpack.packing.prefix import PrefixTree

CLOSE_ENOUGH = 1.01
"""Parts count as balanced once the heaviest is within this ratio of the mean."""
UNEVEN_CUT = 0.25
"""Trades mend an uneven cut but not a torn prefix, so its excess counts for this much."""
REPEATED_WORK = 0.25
"""What a trade is charged for work that it adds to the two parts together."""

# Bounds on the search, which keep it quick for any number of samples and parts.
TRADES_PER_PART = 16
MAX_PARTNERS = 32
MAX_OFFERS = 256
MAX_TRIES = 8


def equal_parts(tree: PrefixTree, parts: int, cost: Cost) -> list[Ints]:
    """The samples of each part. `parts` must divide their number."""
    size = len(tree.lengths) // parts
    forest = Piece.whole(tree.lengths, tree.order, tree.common).without_empty()
    division = _Division(forest, parts, size, cost)
    for _ in range(TRADES_PER_PART * parts):
        if not division.trade():
            break

    room = [size - len(members) for members in division.members]
    fillers = np.split(np.flatnonzero(tree.lengths == 0), np.cumsum(room)[:-1])
    return [
        np.concatenate([forest.samples[members], filler])
        for members, filler in zip(division.members, fillers, strict=True)
    ]


class _Offers(NamedTuple):
    """Subtrees that a part could give to another. The first is no subtree at all."""

    starts: Ints
    """Each one's first sample, among the part's members."""
    sizes: Ints
    saved: Floats
    """The work that leaves with it."""
    added: Floats
    """The work that it brings to the other part."""


class _Division:
    """Parts of at most `size` samples, which are named by their places in `forest`."""

    def __init__(self, forest: Piece, parts: int, size: int, cost: Cost) -> None:
        self._forest = forest
        self._size = size
        self._cost = cost
        self._common_to_all = min(forest.common[1:], default=0)
        self.members = self._ranges(parts)
        self._loads = np.array([self._load(members) for members in self.members])

    def trade(self) -> bool:
        """Lighten the heaviest part. Returns whether that was needed and possible."""
        heavy = int(self._loads.argmax())
        if self._loads[heavy] <= CLOSE_ENOUGH * self._loads.mean():
            return False
        lightest_first = self._loads.argsort(kind="stable")
        for light in lightest_first[:MAX_PARTNERS].tolist():
            if self._loads[light] < self._loads[heavy] and self._trade_between(heavy, light):
                return True
        return False

    def _ranges(self, parts: int) -> list[Ints]:
        forest = self._forest
        count = len(forest.samples)
        torn = np.append(self._cost(forest.common), 0)
        work_before = np.append(0, np.cumsum(self._cost(forest.lengths) - torn[:-1]))
        edges = [0]
        for parts_left in range(parts, 1, -1):
            start = edges[-1]
            room_after = (parts_left - 1) * self._size
            ends = np.arange(max(start, count - room_after), min(start + self._size, count) + 1)
            fair_share = (work_before[-1] - work_before[start]) / parts_left
            excess = np.abs(work_before[ends] - work_before[start] - fair_share)
            edges.append(int(ends[np.argmin(torn[ends] + UNEVEN_CUT * excess)]))
        return np.split(np.arange(count), edges[1:])

    def _load(self, members: Ints) -> float:
        part = self._forest.select(members)
        return float(np.sum(self._cost(part.lengths) - self._cost(part.common)))

    def _trade_between(self, heavy: int, light: int) -> bool:
        ours = self.members[heavy]
        theirs = self.members[light]
        gives = self._offers(ours, theirs)
        takes = self._offers(theirs, ours)

        # [gives, takes] each.
        heavy_after = self._loads[heavy] - gives.saved[:, None] + takes.added
        light_after = self._loads[light] + gives.added[:, None] - takes.saved
        moved = gives.sizes[:, None] - takes.sizes
        fits = (len(theirs) + moved <= self._size) & (len(ours) - moved <= self._size)
        score = np.where(fits, _score(heavy_after, light_after), np.inf)

        # An estimate is too low where one subtree counted on the prefix of the other.
        promising = np.flatnonzero(score < _score(self._loads[heavy], self._loads[light]))
        for pair in promising[score.flat[promising].argsort()[:MAX_TRIES]]:
            give, take = np.unravel_index(pair, score.shape)
            given = ours[gives.starts[give] :][: gives.sizes[give]]
            taken = theirs[takes.starts[take] :][: takes.sizes[take]]
            if self._swap_if_better(heavy, light, given, taken):
                return True
        return False

    def _swap_if_better(self, heavy: int, light: int, given: Ints, taken: Ints) -> bool:
        ours = np.union1d(np.setdiff1d(self.members[heavy], given), taken)
        theirs = np.union1d(np.setdiff1d(self.members[light], taken), given)
        loads = self._load(ours), self._load(theirs)
        if _score(*loads) >= _score(self._loads[heavy], self._loads[light]):
            return False
        self.members[heavy] = ours
        self.members[light] = theirs
        self._loads[[heavy, light]] = loads
        return True

    def _offers(self, members: Ints, others: Ints) -> _Offers:
        part = self._forest.select(members)
        common = np.append(part.common, 0)
        starts, ends = _subtrees(part.common)
        # The rows above a subtree's root stay, for the samples on either side of it.
        root = np.maximum(common[starts], common[ends])
        root = np.maximum(root, self._common_to_all)
        chosen = root.argsort(kind="stable")[:MAX_OFFERS]
        starts, ends, root = starts[chosen], ends[chosen], root[chosen]

        own_work = self._cost(part.lengths) - self._cost(part.common)
        work_before = np.append(0, own_work.cumsum())
        alone = work_before[ends] - work_before[starts] + self._cost(common[starts])
        reach = self._common_with(members, others)
        root_there = np.maximum(reach[starts], reach[ends - 1])
        return _Offers(
            starts=np.append(0, starts),
            sizes=np.append(0, ends - starts),
            saved=np.append(0, alone - self._cost(root)),
            added=np.append(0, alone - self._cost(root_there)),
        )

    def _common_with(self, members: Ints, others: Ints) -> Ints:
        """The longest prefix that each of `members` has in common with any of `others`."""
        both = np.union1d(members, others)
        is_member = np.isin(both, members)
        common = self._forest.select(both).common
        before = _common_with_last_other(common, is_member)
        after = _common_with_last_other(np.roll(common, -1)[::-1], is_member[::-1])[::-1]
        return np.maximum(before, after)


def _score(first_load: Floats | float, second_load: Floats | float) -> Floats:
    return np.maximum(first_load, second_load) + REPEATED_WORK * (first_load + second_load)


def _common_with_last_other(common: Ints, is_member: np.ndarray) -> Ints:
    """For each member, its prefix in common with the nearest sample before it that is none."""
    found = []
    least = 0.0
    for shared, member in zip(common.tolist(), is_member.tolist(), strict=True):
        least = min(least, shared) if member else np.inf
        if member:
            found.append(least)
    return np.array(found, np.int64)


def _subtrees(common: Ints) -> tuple[Ints, Ints]:
    """The first sample and the end of every subtree: each sample alone, and each fork's."""
    spans = [(sample, sample + 1) for sample in range(len(common))]
    open_forks = [(0, 0)]  # (depth, first sample), on the path to the latest sample
    for sample, depth in enumerate([*common[1:].tolist(), 0], start=1):
        first = sample - 1
        while open_forks[-1][0] > depth:
            _, first = open_forks.pop()
            spans.append((first, sample))
        if depth > open_forks[-1][0]:
            open_forks.append((depth, first))
    starts, ends = np.array(spans, np.int64).reshape(-1, 2).T
    return starts, ends
