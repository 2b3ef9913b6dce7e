"""The samples of a mini-batch, and the room that any group of them takes."""

from collections.abc import Callable

import numpy as np

from rlpack.packing.arrays import Ints
from rlpack.packing.cost import Cost
from rlpack.packing.prefix import PrefixTree
from rlpack.packing.spec import Spec

Members = list[int]
"""The samples of one micro-batch, by their places in the prefix tree's order."""


class Samples:
    """What every step of planning works from.

    A sample is known by its place in the prefix tree's order. A family is a range of places in
    which each sample shares a prefix with the one before it.

    Attributes:
        order: [B]: the caller's index of the sample at each place.
        lengths: [B]: its tokens.
        common: [B]: the tokens that it shares with the sample at the place before.
        spec: The alignment.
        layout: "thd" or "bshd".
        limit: The most padded rows of a micro-batch, before the context-parallel cut.
        cost: The measure of work.
    """

    def __init__(self, tree: PrefixTree, spec: Spec, layout: str, limit: int, cost: Cost) -> None:
        self.order = tree.order
        self.lengths = tree.lengths[tree.order]
        self.common = tree.common
        self.spec = spec
        self.layout = layout
        self.limit = limit
        self.cost = cost

    def shared(self, places: Ints | Members) -> Ints:
        """The tokens that each of these ascending samples shares with the one listed before it.

        Only neighbours in the tree are counted on, so packing may find more.
        """
        places = np.asarray(places, np.int64)
        follows_neighbour = np.diff(places, prepend=-2) == 1  # the first follows nothing
        return self.common[places] * follows_neighbour

    def rows(self, batch: Members) -> int:
        """The padded rows of a micro-batch, before the context-parallel cut."""
        lengths = self.lengths[batch]
        if self.layout == "thd":
            slots = self.spec.slots(lengths - self.shared(batch))
            return self.spec.total(int(slots.sum()))
        return self.bshd_rows(int(lengths.max(initial=0)), len(batch))

    def bshd_rows(self, longest: int, count: int) -> int:
        """The padded rows of a BSHD micro-batch of `count` samples."""
        count = max(count, 1)  # a dummy is one sequence of padding
        return count * self.spec.width(longest, count)

    def total_rows(self, batches: list[Members]) -> int:
        """The padded rows of these micro-batches together."""
        return sum(self.rows(batch) for batch in batches)

    def least_limit(self, places: Ints) -> int:
        """The rows of the longest of these samples alone, which no micro-batch of it undercuts."""
        if len(places) == 0:
            return self.rows([])
        longest = int(places[self.lengths[places].argmax()])
        return self.rows([longest])


def cut_ranges(start: int, stop: int, end_from: Callable[[int], int]) -> list[int]:
    """The edges of ranges that cover start..stop. One that begins at i ends at end_from(i)."""
    edges = [start]
    while edges[-1] < stop:
        edges.append(end_from(edges[-1]))
    return edges
