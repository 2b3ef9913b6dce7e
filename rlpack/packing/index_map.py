"""The index map: which row of the padded buffer holds each token, built on the host from lengths.

The buffer has T rows, cut into slots. THD and BSHD differ only in where the slots lie. A
context-parallel shard is a selection of rows, and a shared prefix is rows that several samples
point at.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rlpack.errors import InputError
from rlpack.packing.arrays import Ints, boundaries, ranges
from rlpack.packing.prefix import PrefixTree
from rlpack.packing.spec import Spec

MAX_ROWS = 2**31 - 1  # cu_seqlens is int32


def zigzag(bounds: Ints, cp: int) -> Ints:
    """[cp, T/cp]: every rank's rows. Of each slot's 2*cp chunks, rank k holds k and 2*cp-1-k.

    An early and a late chunk together give each rank the same work in causal attention.
    """
    if cp == 1:
        return np.arange(bounds[-1])[None]
    chunk_sizes = np.diff(bounds) // (2 * cp)  # [slots]
    ranks = np.arange(cp)
    chunks = np.stack([ranks, 2 * cp - 1 - ranks], axis=-1)  # [cp, 2]
    starts = bounds[:-1, None] + chunk_sizes[:, None] * chunks[:, None]  # [cp, slots, 2]
    sizes = np.tile(chunk_sizes.repeat(2), cp)
    return ranges(starts.ravel(), sizes).reshape(cp, -1)


@dataclass(eq=False)
class IndexMap:
    """Where the N tokens of B samples lie in a buffer of T rows.

    Attributes:
        lengths: [B]: the tokens in each sample.
        rows: [N]: each token's row.
        bounds: [slots + 1]: the slot boundaries, strictly increasing from 0 to T.
        cp: The number of context-parallel ranks.
        stored: With shared prefixes, the tokens that own their row.
        reach: With shared prefixes, [T]: row k is a key for the rows from k up to, but not
            including, reach[k].
        first_positions: [B]: where each sample's tokens begin, if its earlier ones lie elsewhere.
    """

    lengths: Ints
    rows: Ints
    bounds: Ints
    cp: int = 1
    stored: Ints | None = None
    reach: Ints | None = None
    first_positions: Ints | None = None

    @classmethod
    def thd(cls, lengths: Ints, spec: Spec) -> "IndexMap":
        """One slot after another, each just large enough for its sample."""
        starts, bounds = _thd_slots(lengths, spec)
        return cls(lengths, ranges(starts, lengths), bounds, spec.cp)

    @classmethod
    def bshd(cls, lengths: Ints, spec: Spec) -> "IndexMap":
        """Slots of one width, with each sample at the start of its own."""
        count = max(len(lengths), 1)  # a dummy is one slot of padding
        longest = int(lengths.max(initial=0))
        width = spec.width(longest, count)
        _check_size(count * width)
        bounds = np.arange(count + 1) * width
        starts = bounds[: len(lengths)]
        return cls(lengths, ranges(starts, lengths), bounds, spec.cp)

    @classmethod
    def shared(cls, tree: PrefixTree, spec: Spec) -> "IndexMap":
        """THD in depth-first order: a sample's slot holds what it adds to the sample before it."""
        if not tree.common.any():
            return cls.thd(tree.lengths, spec)
        # These have one entry for each sample, in the tree's order.
        own_lengths = tree.lengths[tree.order] - tree.common
        first_tokens = boundaries(tree.lengths)[tree.order]
        slot_starts, bounds = _thd_slots(own_lengths, spec)
        slot_ends = slot_starts + spec.slots(own_lengths)

        stored = ranges(first_tokens + tree.common, own_lengths)
        rows = np.empty(tree.lengths.sum(), np.int64)
        rows[stored] = ranges(slot_starts, own_lengths)
        reach = bounds[1:].repeat(np.diff(bounds))

        # A sample takes the rows of its prefix from the one before, whose rows are all known.
        for sample in tree.common.nonzero()[0]:
            size = tree.common[sample]
            source = first_tokens[sample - 1]
            target = first_tokens[sample]
            prefix_rows = rows[source : source + size]
            rows[target : target + size] = prefix_rows
            reach[prefix_rows] = slot_ends[sample]
        return cls(tree.lengths, rows, bounds, spec.cp, stored, reach)

    @property
    def total(self) -> int:
        """T: the rows of the buffer, over all context-parallel ranks."""
        return int(self.bounds[-1])

    @property
    def positions(self) -> Ints:
        """[N]: each token's place in its sample."""
        if self.first_positions is None:
            return ranges(np.zeros_like(self.lengths), self.lengths)
        return ranges(self.first_positions, self.lengths)

    @cached_property
    def row_positions(self) -> Ints:
        """[T]: the place of each row's token in its sample; 0 on padding."""
        positions = np.zeros(self.total, np.int64)
        positions[self.rows] = self.positions
        return positions

    @property
    def last_rows(self) -> Ints:
        """The row of each sample's last token. An empty sample has no entry."""
        return self.rows[self.lengths.cumsum()[self.lengths > 0] - 1]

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
        if self.cp == 1:
            return tokens
        return tokens[self.shards[cp_rank]]

    @cached_property
    def places(self) -> Ints:
        """[N]: each token's place in all ranks' shards, laid end to end."""
        if self.cp == 1:
            return self.rows
        place_of_row = np.empty(self.total, np.int64)
        place_of_row[self.shards.ravel()] = np.arange(self.total)
        return place_of_row[self.rows]


def _thd_slots(lengths: Ints, spec: Spec) -> tuple[Ints, Ints]:
    """Each sequence's first row, and the boundaries of the slots."""
    edges = boundaries(spec.slots(lengths))
    used = int(edges[-1])
    total = spec.total(used)
    _check_size(total)

    # Boundaries must increase strictly, so an empty sequence gets no slot.
    is_boundary = np.concatenate([[True], lengths > 0])
    bounds = edges[is_boundary]
    if total > used:  # the padding at the end is a slot of its own
        bounds = np.concatenate([bounds, [total]])
    return edges[:-1], bounds


def _check_size(rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"a micro-batch of {rows:,} rows is past the limit of {MAX_ROWS:,}")
