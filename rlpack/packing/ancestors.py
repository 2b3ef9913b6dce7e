"""Which rows of the waiting pieces a micro-batch attends to."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlpack.packing.arrays import Ints, boundaries
from rlpack.packing.index_map import IndexMap
from rlpack.packing.pieces import Piece


@dataclass(frozen=True, eq=False)
class Ancestors:
    """H rows: those of some waiting pieces, one piece after another.

    Samples are in depth-first order, so the micro-batch's rows that see one of them are
    consecutive: from `first` up to, but not including, `reach`.
    """

    depths: list[int]
    """The pieces, by their place on the stack."""
    first: Ints
    """[H]."""
    reach: Ints
    """[H]. It is 0 for a row that nothing sees."""
    positions: Ints
    """[H]: each row's place in its sample."""
    shards: Ints
    """[cp, H/cp]: the ones that each context-parallel rank holds."""
    entries: Ints
    """For each of the micro-batch's samples, where it goes on from, or -1 if it starts here.

    That is a place among the distinct last rows of the pieces' samples, one piece after another.
    """

    @classmethod
    def of(
        cls, piece: Piece, index: IndexMap, waiting: Sequence[tuple[Piece, IndexMap]]
    ) -> "Ancestors | None":
        """For a piece and its index map, under the waiting ones. None if it sees none of them."""
        if not piece.starts.any():
            return None
        # A sample that adds no rows has no slot, and sees what the one before it sees.
        members = np.flatnonzero(piece.own)
        depths = []
        firsts = []
        reaches = []
        positions = []
        shards = []
        entries = np.full(len(piece.samples), -1)
        rows_so_far = 0
        exits_so_far = 0
        for depth, (above, above_index) in enumerate(waiting):
            first, reach = _readers(piece.samples[members], index.bounds, above, above_index)
            if not reach.any():
                continue
            depths.append(depth)
            firsts.append(first)
            reaches.append(reach)
            positions.append(above_index.row_positions)
            shards.append(above_index.shards + rows_so_far)
            rows_so_far += above_index.total

            # A deeper piece has a sample's later rows, and overwrites this.
            exits, exit_of_sample = np.unique(above_index.last_rows, return_inverse=True)
            with_rows = above.samples[above.lengths > 0]
            _, here, there = np.intersect1d(piece.samples, with_rows, return_indices=True)
            entries[here] = exits_so_far + exit_of_sample[there]
            exits_so_far += len(exits)
        return cls(
            depths=depths,
            first=np.concatenate(firsts),
            reach=np.concatenate(reaches),
            positions=np.concatenate(positions),
            shards=np.concatenate(shards, axis=1),
            entries=entries,
        )


def _readers(samples: Ints, bounds: Ints, above: Piece, above_index: IndexMap) -> tuple[Ints, Ints]:
    """For each row of `above`, the range of rows that see it. `samples` has one for each slot."""
    first = np.zeros(above_index.total, np.int64)
    reach = np.zeros(above_index.total, np.int64)
    token_starts = boundaries(above.lengths)
    _, slots, members = np.intersect1d(samples, above.samples, return_indices=True)
    for slot, member in zip(slots.tolist(), members.tolist(), strict=True):
        rows = above_index.rows[token_starts[member] : token_starts[member + 1]]
        unseen = rows[reach[rows] == 0]
        first[unseen] = bounds[slot]
        reach[rows] = bounds[slot + 1]
    return first, reach
