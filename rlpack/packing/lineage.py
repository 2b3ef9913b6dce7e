"""Which row comes before each row: all that a recurrent layer needs to know of a packing.

Attention reads every earlier row of a sample. A recurrent layer reads only the state that the row
before has left, so a branch starts from its parent's state, and a sample from none.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rlpack.packing.ancestors import Ancestors
from rlpack.packing.arrays import Ints, boundaries, ranges
from rlpack.packing.index_map import IndexMap

NONE = -1


class Level(NamedTuple):
    """Stretches of rows without a branch, whose parents are all in the level before."""

    rows: Ints
    """Those of one stretch after another."""
    lengths: Ints
    """[stretches], longest first."""
    parents: Ints
    """[stretches]: places in the level before. In the first level: entries, or NONE."""
    last_rows: Ints
    """[stretches]."""


class Histories(NamedTuple):
    """The rows laid out for a convolution: each unbroken run follows a copy of its history."""

    sources: Ints
    """A row, or past T a row of the entries' histories, or NONE for zeros."""
    places: Ints
    """[T]: where each row's own copy lies in `sources`."""


@dataclass(frozen=True, eq=False)
class Lineage:
    """The tree of a micro-batch's T rows.

    Attributes:
        parents: [T]: the row before each, or NONE, or T + e for entry e. The entries are the exits
            of the waiting pieces, one piece after another.
        exits: The rows whose state a piece below this one may start from, ascending.
    """

    parents: Ints
    exits: Ints

    @classmethod
    def of(
        cls, index: IndexMap, ancestors: Ancestors | None = None, waits: bool = False
    ) -> "Lineage":
        """The lineage that an index map gives. Only a piece that `waits` has exits."""
        # Padding continues its slot, where nothing reads it.
        parents = np.arange(index.total) - 1
        parents[index.bounds[:-1]] = NONE

        has_rows = index.lengths > 0
        first_tokens = boundaries(index.lengths)[:-1][has_rows]
        before_tokens = np.roll(index.rows, 1)
        before_tokens[first_tokens] = NONE
        if ancestors is not None:
            entries = ancestors.entries[has_rows]
            before_tokens[first_tokens] = np.where(entries == NONE, NONE, index.total + entries)
        owners = slice(None) if index.stored is None else index.stored
        parents[index.rows[owners]] = before_tokens[owners]
        return cls(parents, np.unique(index.last_rows) if waits else np.zeros(0, np.int64))

    @cached_property
    def levels(self) -> list[Level]:
        """The stretches between branches and exits, by how many lie above them."""
        total = len(self.parents)
        branch_points = self.parents[self._run_starts]
        stops = np.concatenate([branch_points, self.exits]) + 1
        starts = np.union1d(self._run_starts, stops[stops < total])
        lengths = np.diff(starts, append=total)
        parent_rows = self.parents[starts]
        is_root = (parent_rows == NONE) | (parent_rows >= total)
        parents = np.where(is_root, NONE, starts.searchsorted(parent_rows, "right") - 1)

        depths = np.zeros(len(starts), np.int64)
        for stretch in np.flatnonzero(~is_root).tolist():  # a parent always comes first
            depths[stretch] = depths[parents[stretch]] + 1
        order = np.lexsort((-lengths, depths))
        edges = boundaries(np.bincount(depths))
        place_in_level = order.argsort() - edges[depths]
        entries = np.maximum(parent_rows - total, NONE)
        origins = np.where(is_root, entries, place_in_level[parents])

        levels = []
        for members in np.split(order, edges[1:-1]):
            sizes = lengths[members]
            last_rows = starts[members] + sizes - 1
            levels.append(Level(ranges(starts[members], sizes), sizes, origins[members], last_rows))
        return levels

    def histories(self, size: int) -> Histories:
        """For a convolution that reads `size` rows before each. An entry brings that many."""
        total = len(self.parents)
        starts = self._run_starts
        runs_so_far = starts.searchsorted(np.arange(total), "right")
        places = np.arange(total) + size * runs_so_far
        sources = np.empty(total + size * len(starts), np.int64)
        sources[places] = np.arange(total)

        current = starts
        for distance in range(1, size + 1):
            parents = self.parents[current.clip(0, total - 1)]
            last_of_entry = total + (parents - total + 1) * size - 1
            before_row = np.where(parents < total, parents, last_of_entry)
            current = np.select(
                [current == NONE, current >= total], [NONE, current - 1], before_row
            )
            sources[places[starts] - distance] = current
        return Histories(sources, places)

    @cached_property
    def _run_starts(self) -> Ints:
        """The rows that do not continue the row above them in the buffer."""
        breaks = self.parents != np.arange(len(self.parents)) - 1
        breaks[0] = True
        return np.flatnonzero(breaks)
