"""What verl puts in each packed row, quirks included, as index arithmetic."""

import numpy as np
from torch import Tensor

from rlpack.packing.arrays import Gather, Ints, ranges
from rlpack.packing.index_map import IndexMap
from rlpack.packing.packed import Packed

NO_TOKEN = -1


def index_map(lengths: Ints, bounds: Ints, cp: int, zigzag: bool = True) -> IndexMap:
    """Each sample at the start of its slot. Without zigzag, a rank holds consecutive rows."""
    index = IndexMap(lengths, ranges(bounds[:-1], lengths), bounds, cp)
    if not zigzag:
        index.shards = np.arange(index.total).reshape(cp, -1)
    return index


def rolled(packed: Packed, zigzag: bool = True) -> Tensor:
    """verl's labels: each row's successor, wrapping around its slot, its sample or the buffer."""
    index = packed.index
    rows = index.shards[packed.cp_rank]
    if packed.layout == "thd" and zigzag and index.cp == 1:
        start = np.zeros_like(rows)
        size = np.full_like(rows, index.total)
    else:
        slots = _slots(index, rows)
        start = index.bounds[slots]
        size = np.diff(index.bounds)[slots] if zigzag else index.lengths[slots]

    # The extra entry is what a row without a successor reads.
    token_of_row = np.full(index.total + 1, NO_TOKEN)
    token_of_row[index.rows] = np.arange(len(index.rows))
    place = rows - start
    successor = start + (place + 1) % size.clip(1)
    tokens = token_of_row[np.where(place < size, successor, NO_TOKEN)]
    return Gather(tokens, packed.device)(packed.token_ids).view(packed.input_ids.shape)


def zigzag_positions(index: IndexMap, rank: int, roll: bool) -> Ints:
    """verl numbers padding too in a slot's first half, and rolls all but each chunk's last row."""
    rows = index.shards[rank]
    slots = _slots(index, rows)
    place = rows - index.bounds[slots]
    size = np.diff(index.bounds)[slots]
    is_numbered = place < np.maximum(index.lengths[slots], size // 2)
    positions = place * is_numbered
    if not roll:
        return positions
    chunk_size = size // (2 * index.cp)
    ends_chunk = (place + 1) % chunk_size == 0
    ends_slot = place + 1 == size
    return np.where(ends_chunk, positions * ~ends_slot, np.roll(positions, -1))


def _slots(index: IndexMap, rows: Ints) -> Ints:
    return index.bounds.searchsorted(rows, "right") - 1
