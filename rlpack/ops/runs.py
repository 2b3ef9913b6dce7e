"""Which keys each query sees: the one description of packing, sharing and context parallelism.

Rows are in depth-first order, so the rows that see a key are consecutive: query row q sees key
row k exactly if k <= q < reach[k]. In a plain sequence `reach` is the end of its slot; in a
shared prefix, the end of the last sample that has it. A context-parallel rank holds some of the
query rows and gathers all keys.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rlpack.packing.arrays import Ints
from rlpack.packing.index_map import IndexMap


class Run(NamedTuple):
    """Consecutive queries over consecutive keys. A causal run is `count` equal squares in a row."""

    queries: slice
    keys: slice
    causal: bool
    count_: int = 1


@dataclass(eq=False)
class Runs:
    bounds: Ints
    queries: Ints
    """This rank's rows, ascending."""
    reach: Ints
    kernel_state: dict[str, Any] = field(default_factory=dict)
    """What a kernel derives from the rest, kept for the next layer."""

    @classmethod
    def of(cls, index: IndexMap, cp_rank: int = 0) -> "Runs":
        reach = (
            index.bounds[1:].repeat(np.diff(index.bounds)) if index.reach is None else index.reach
        )
        return cls(index.bounds, index.shards[cp_rank], reach)

    @cached_property
    def plain(self) -> bool:
        """Whether every slot is a causal sequence on this rank, and no more."""
        return all(run.causal for run in self.runs) and len(self.queries) == len(self.reach)

    @cached_property
    def runs(self) -> list[Run]:
        """The causal runs, which cover each query once, then those over earlier keys."""
        slot = self.bounds.searchsorted(self.queries, "right") - 1
        cuts = np.flatnonzero(
            (np.diff(self.queries, prepend=-2) != 1) | (np.diff(slot, prepend=-1) != 0)
        )
        sizes = np.diff(cuts, append=len(self.queries))
        causal: list[Run] = []
        full: list[Run] = []
        for start, size, row, first in np.stack(
            [cuts, sizes, self.queries[cuts], self.bounds[slot[cuts]]], 1
        ).tolist():
            last = causal[-1] if causal else None
            if last and last.keys.stop == row and row - last.keys.start == size * last.count_:
                queries, keys = (
                    slice(last.queries.start, start + size),
                    slice(last.keys.start, row + size),
                )
                causal[-1] = Run(queries, keys, True, last.count_ + 1)
            else:
                causal.append(Run(slice(start, start + size), slice(row, row + size), True))
            if first < row:
                full.append(Run(slice(start, start + size), slice(first, row), False))
        return causal + full + self._prefix_runs()

    def _prefix_runs(self) -> list[Run]:
        """Each node of the prefix tree, under all the later slots that descend from it."""
        edges = np.union1d(np.flatnonzero(np.diff(self.reach)) + 1, self.bounds)
        starts = edges[:-1]
        after = self.queries.searchsorted(self.bounds[self.bounds.searchsorted(starts, "right")])
        until = self.queries.searchsorted(self.reach[starts])
        nodes = np.stack([after, until, starts, edges[1:]], 1)[after < until]
        return [Run(slice(q0, q1), slice(k0, k1), False) for q0, q1, k0, k1 in nodes.tolist()]
