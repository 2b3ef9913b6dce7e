"""Which keys each query sees: the one description of packing, sharing and context parallelism.

Rows are in depth-first order, so the rows that see a key are consecutive: query row q sees key
row k exactly if k <= q < reach[k]. In a plain sequence `reach` is the end of its slot; in a
shared prefix, the end of the last sample that has it. A context-parallel rank holds some of the
query rows and gathers all keys.

The keys of waiting pieces come after the micro-batch's own, and each has a first row that sees it.

A window narrows this by position: a query sees only keys at or after its `earliest` position. That
covers sliding windows and chunked attention, over shared prefixes too.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rlpack.packing.ancestors import Ancestors
from rlpack.packing.arrays import Ints
from rlpack.packing.index_map import IndexMap


class Run(NamedTuple):
    """Consecutive queries over consecutive keys.

    Attributes:
        queries: Places among this rank's rows.
        keys: Rows of the whole buffer.
        causal: If set, the run is `count_` equal causal squares, one after another. Otherwise
            every query sees every key.
        count_: The number of squares. A tuple already has a `count`.
    """

    queries: slice
    keys: slice
    causal: bool
    count_: int = 1

    @property
    def pairs(self) -> int:
        """Its queries times its keys."""
        query_count = self.queries.stop - self.queries.start
        key_count = self.keys.stop - self.keys.start
        return query_count * key_count


class Window(NamedTuple):
    """How far back each query looks.

    Attributes:
        positions: [keys]: each key's place in its sample.
        earliest: [queries]: the first position that each sees. At most its own.
    """

    positions: Ints
    earliest: Ints


@dataclass(eq=False)
class Runs:
    """The attention pattern of one micro-batch of T rows, on one context-parallel rank.

    Attributes:
        bounds: [slots + 1]: the slot boundaries, from 0 to T.
        queries: This rank's rows, or those of them that need an answer, ascending.
        reach: [T]: for each key, the first later row that does not see it.
        ancestors: The keys after those T.
        cp: The number of context-parallel ranks.
        window: None if every query looks back to the start of its sample.
        kernel_state: What a kernel derives from the rest, kept for the next layer.
    """

    bounds: Ints
    queries: Ints
    reach: Ints
    ancestors: Ancestors | None = None
    cp: int = 1
    window: Window | None = None
    kernel_state: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, index: IndexMap, cp_rank: int = 0, ancestors: Ancestors | None = None) -> "Runs":
        """The pattern that an index map gives this rank."""
        reach = index.reach
        if reach is None:  # nothing is shared, so each key reaches to the end of its slot
            slot_sizes = np.diff(index.bounds)
            reach = index.bounds[1:].repeat(slot_sizes)
        return cls(index.bounds, index.shards[cp_rank], reach, ancestors, index.cp)

    def for_queries(self, places: Ints) -> "Runs":
        """The pattern for some of the queries, by their ascending places."""
        window = self.window and self.window._replace(earliest=self.window.earliest[places])
        return replace(self, queries=self.queries[places], window=window)

    def within(self, size: int, index: IndexMap, chunked: bool = False) -> "Runs":
        """Narrow the pattern to a window. It stays as it is if the window cuts no sample.

        Args:
            size: The most keys that a query sees, its own included.
            index: The index map that the pattern was made of.
            chunked: Whether samples are cut into chunks of that size. Otherwise the window slides.
        """
        positions = index.row_positions
        if positions.max(initial=0) < size:
            return self
        own = positions[self.queries]
        earliest = own - own % size if chunked else own - (size - 1)
        if self.ancestors is not None:
            positions = np.concatenate([positions, self.ancestors.positions])
        return replace(self, window=Window(positions, earliest))

    @cached_property
    def reader_places(self) -> tuple[Ints, Ints]:
        """For every key, the range of places among the queries that see it, windows aside."""
        first = np.arange(len(self.reach))
        reach = self.reach
        if self.ancestors is not None:
            first = np.concatenate([first, self.ancestors.first])
            reach = np.concatenate([reach, self.ancestors.reach])
        return self.queries.searchsorted(first), self.queries.searchsorted(reach)

    @cached_property
    def runs(self) -> list[Run]:
        """The causal runs, which cover each query once, then those over earlier keys."""
        causal: list[Run] = []
        earlier_in_slot: list[Run] = []
        for start, size, row, slot_start in self.stretches():
            queries = slice(start, start + size)
            keys = slice(row, row + size)
            if causal and _continues(causal[-1], keys):
                # Equal squares go to the kernel as one batch.
                last = causal[-1]
                causal[-1] = Run(
                    queries=slice(last.queries.start, queries.stop),
                    keys=slice(last.keys.start, keys.stop),
                    causal=True,
                    count_=last.count_ + 1,
                )
            else:
                causal.append(Run(queries, keys, causal=True))
            if slot_start < row:  # context parallelism cut the slot before this stretch
                earlier_in_slot.append(Run(queries, slice(slot_start, row), causal=False))
        return causal + earlier_in_slot + self._prefix_runs() + self._ancestor_runs()

    def stretches(self) -> list[list[int]]:
        """Cut this rank's rows wherever they skip a row or enter another slot.

        Returns:
            For each stretch: its place among this rank's rows, its size, its first row, and the
            first row of its slot.
        """
        slot = self.bounds.searchsorted(self.queries, "right") - 1
        # The prepended values make the first row begin a stretch.
        skips_rows = np.diff(self.queries, prepend=-2) != 1
        enters_slot = np.diff(slot, prepend=-1) != 0
        starts = np.flatnonzero(skips_rows | enters_slot)
        sizes = np.diff(starts, append=len(self.queries))
        first_rows = self.queries[starts]
        slot_starts = self.bounds[slot[starts]]
        return np.stack([starts, sizes, first_rows, slot_starts], axis=1).tolist()

    def _prefix_runs(self) -> list[Run]:
        """Each node of the prefix tree, under all the later slots that descend from it."""
        # A node is a range of keys that lie in one slot and have one reach.
        reach_changes = np.flatnonzero(np.diff(self.reach)) + 1
        edges = np.union1d(reach_changes, self.bounds)
        key_starts = edges[:-1]
        key_stops = edges[1:]

        # The queries of a node's own slot see it through the other runs.
        slot_ends = self.bounds[self.bounds.searchsorted(key_starts, "right")]
        query_starts = self.queries.searchsorted(slot_ends)
        query_stops = self.queries.searchsorted(self.reach[key_starts])

        return _full_runs(query_starts, query_stops, key_starts, key_stops)

    def _ancestor_runs(self) -> list[Run]:
        """Each range of the waiting keys that the same rows see."""
        if self.ancestors is None:
            return []
        first = self.ancestors.first
        reach = self.ancestors.reach
        changes = (np.diff(first, prepend=-1) != 0) | (np.diff(reach, prepend=-1) != 0)
        starts = np.flatnonzero(changes)
        stops = np.append(starts[1:], len(reach))
        query_starts = self.queries.searchsorted(first[starts])
        query_stops = self.queries.searchsorted(reach[starts])
        own_keys = len(self.reach)
        return _full_runs(query_starts, query_stops, own_keys + starts, own_keys + stops)


def _full_runs(
    query_starts: Ints, query_stops: Ints, key_starts: Ints, key_stops: Ints
) -> list[Run]:
    """A run for each of these ranges that has a query."""
    nodes = np.stack([query_starts, query_stops, key_starts, key_stops], axis=1)
    seen_nodes = nodes[query_starts < query_stops]
    return [
        Run(slice(query_start, query_stop), slice(key_start, key_stop), causal=False)
        for query_start, query_stop, key_start, key_stop in seen_nodes.tolist()
    ]


def _continues(run: Run, keys: slice) -> bool:
    """Whether the square over `keys` directly follows the squares of `run`, and has their size."""
    size = keys.stop - keys.start
    run_size = run.keys.stop - run.keys.start
    return run.keys.stop == keys.start and run_size == size * run.count_
