"""The index map: which row of the padded buffer holds each token, built on the host from lengths.

The buffer has T rows, cut into slots. THD and BSHD differ only in where the slots lie. A
context-parallel shard is a selection of rows, and a shared prefix is rows that several samples
point at.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rlpack.packing.arrays import Ints, boundaries, ranges
from rlpack.packing.prefix import PrefixTree
from rlpack.packing.spec import Spec

MAX_ROWS = 2**31 - 1  # cu_seqlens is int32


def zigzag(bounds: Ints, cp: int) -> Ints:
    """[cp, T/cp]: every rank's rows. Of each slot's 2*cp chunks, rank k holds k and 2*cp-1-k."""
    if cp == 1:
        return np.arange(bounds[-1])[None]
    size = np.diff(bounds) // (2 * cp)
    chunk = np.stack([np.arange(cp), 2 * cp - 1 - np.arange(cp)], axis=-1)
    starts = bounds[:-1, None] + size[:, None] * chunk[:, None]  # [cp, slots, 2]
    return ranges(starts.ravel(), np.tile(size.repeat(2), cp)).reshape(cp, -1)


@dataclass(eq=False)
class IndexMap:
    lengths: Ints
    """[B]: tokens in each sample."""
    rows: Ints
    """[N]: each token's row."""
    bounds: Ints
    """Slot boundaries, strictly increasing from 0 to T."""
    cp: int = 1
    stored: Ints | None = None
    """With shared prefixes: the tokens that own their row."""
    reach: Ints | None = None
    """With shared prefixes, [T]: row k is a key for the rows from k up to, not including, reach[k]."""

    @classmethod
    def thd(cls, lengths: Ints, spec: Spec) -> "IndexMap":
        starts, bounds = _thd_slots(lengths, spec)
        return cls(lengths, ranges(starts, lengths), bounds, spec.cp)

    @classmethod
    def bshd(cls, lengths: Ints, spec: Spec) -> "IndexMap":
        count = max(len(lengths), 1)
        width = spec.width(int(lengths.max(initial=0)), count)
        _check_size(count * width)
        bounds = np.arange(count + 1) * width
        return cls(lengths, ranges(bounds[: len(lengths)], lengths), bounds, spec.cp)

    @classmethod
    def shared(cls, tree: PrefixTree, spec: Spec) -> "IndexMap":
        """THD in depth-first order: a sample's slot holds what it adds to the sample before it."""
        if not tree.common.any():
            return cls.thd(tree.lengths, spec)
        own = tree.lengths[tree.order] - tree.common
        starts, bounds = _thd_slots(own, spec)
        first = boundaries(tree.lengths)[tree.order]
        stored = ranges(first + tree.common, own)
        rows = np.empty(tree.lengths.sum(), np.int64)
        rows[stored] = ranges(starts, own)
        reach = bounds[1:].repeat(np.diff(bounds))
        ends = starts + spec.slots(own)
        for i in tree.common.nonzero()[0]:
            prefix = rows[first[i - 1] : first[i - 1] + tree.common[i]]
            rows[first[i] : first[i] + len(prefix)] = prefix
            reach[prefix] = ends[i]
        return cls(tree.lengths, rows, bounds, spec.cp, stored, reach)

    @property
    def total(self) -> int:
        return int(self.bounds[-1])

    @property
    def positions(self) -> Ints:
        """[N]: each token's place in its sample."""
        return ranges(np.zeros_like(self.lengths), self.lengths)

    @cached_property
    def shards(self) -> Ints:
        """[cp, T/cp]: every context-parallel rank's rows."""
        return zigzag(self.bounds, self.cp)

    def tokens_on(self, cp_rank: int) -> Ints:
        """[T/cp]: the token in each of a rank's rows, -1 on padding."""
        tokens = np.full(self.total, -1)
        if self.stored is None:
            tokens[self.rows] = np.arange(len(self.rows))
        else:
            tokens[self.rows[self.stored]] = self.stored
        return tokens if self.cp == 1 else tokens[self.shards[cp_rank]]

    @cached_property
    def places(self) -> Ints:
        """[N]: each token's place in all ranks' shards, laid end to end."""
        if self.cp == 1:
            return self.rows
        place = np.empty(self.total, np.int64)
        place[self.shards.ravel()] = np.arange(self.total)
        return place[self.rows]


def _thd_slots(lengths: Ints, spec: Spec) -> tuple[Ints, Ints]:
    """Each sequence's first row, and the boundaries of the non-empty slots and of the tail dummy."""
    edges = boundaries(spec.slots(lengths))
    total = spec.total(int(edges[-1]))
    _check_size(total)
    bounds = edges[np.concatenate([[True], lengths > 0])]
    return edges[:-1], bounds if total == edges[-1] else np.concatenate([bounds, [total]])


def _check_size(rows: int) -> None:
    if rows > MAX_ROWS:
        raise ValueError(f"a micro-batch of {rows:,} rows is past the limit of {MAX_ROWS:,}")
