"""Which row comes before each row: all that a recurrent layer needs to know of a packing.

Attention reads every earlier row of a sample. A recurrent layer reads only the state that the row
before has left, so a branch starts from its parent's state, and a sample from none.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rlpack.packing.ancestors import Ancestors
from rlpack.packing.arrays import Ints, boundaries
from rlpack.packing.index_map import IndexMap

NONE = -1
MOST_REPEATED_ROWS = 24
"""Scanning so few rows again for each branch costs less than a kernel call and a chunk for them."""


class Stretches(NamedTuple):
    """Consecutive rows without a branch."""

    bounds: Ints
    """[stretches + 1]."""
    parents: Ints
    """[stretches]: another stretch, or NONE."""
    entries: Ints
    """[stretches]: the entry that one without a parent starts from, or NONE."""


class _Sequence(NamedTuple):
    stretch: int
    """The one that it ends with."""
    depth: int
    origin: int
    """The stretch whose state it starts from. At depth 0: an entry, or NONE."""
    rows: Ints


class Level(NamedTuple):
    """Sequences of rows, whose parents are all in the level before."""

    rows: Ints
    """Those of one sequence after another. A row may begin several."""
    lengths: Ints
    """[sequences], longest first."""
    parents: Ints
    """[sequences]: places in the level before. In the first level: entries, or NONE."""
    last_rows: Ints
    """[sequences]."""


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
    def stretches(self) -> Stretches:
        """The rows, cut after each branch point and each exit."""
        total = len(self.parents)
        branch_points = self.parents[self._run_starts]
        stops = np.concatenate([branch_points, self.exits]) + 1
        starts = np.union1d(self._run_starts, stops[stops < total])
        parent_rows = self.parents[starts]
        is_root = (parent_rows == NONE) | (parent_rows >= total)
        parents = np.where(is_root, NONE, starts.searchsorted(parent_rows, "right") - 1)
        entries = np.maximum(parent_rows - total, NONE)
        return Stretches(np.append(starts, total), parents, entries)

    @cached_property
    def levels(self) -> list[Level]:
        """The sequences that a scan runs, by how many lie above them."""
        by_depth: dict[int, list[_Sequence]] = defaultdict(list)
        for sequence in self._sequences():
            by_depth[sequence.depth].append(sequence)

        levels = []
        places: dict[int, int] = {}
        for depth in range(len(by_depth)):
            members = sorted(by_depth[depth], key=lambda member: -len(member.rows))
            origins = [places[member.origin] if depth else member.origin for member in members]
            places = {member.stretch: place for place, member in enumerate(members)}
            rows = np.concatenate([member.rows for member in members])
            lengths = np.array([len(member.rows) for member in members])
            levels.append(Level(rows, lengths, np.array(origins), rows[lengths.cumsum() - 1]))
        return levels

    def _sequences(self) -> Iterator[_Sequence]:
        """One for each stretch, but a short one only begins each of its children's."""
        bounds, parents, entries = self.stretches
        has_children = np.isin(np.arange(len(parents)), parents)
        may_repeat = has_children & ~np.isin(bounds[1:] - 1, self.exits)
        no_rows = bounds[:0]
        beginnings: dict[int, tuple[int, int, Ints]] = {}  # what a stretch's children start with
        for stretch, parent in enumerate(parents.tolist()):  # a parent always comes first
            depth, origin, before = beginnings.get(parent, (0, entries[stretch], no_rows))
            rows = np.append(before, np.arange(bounds[stretch], bounds[stretch + 1]))
            if may_repeat[stretch] and len(rows) <= MOST_REPEATED_ROWS:
                beginnings[stretch] = (depth, origin, rows)
            else:
                beginnings[stretch] = (depth + 1, stretch, no_rows)
                yield _Sequence(stretch, depth, origin, rows)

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
