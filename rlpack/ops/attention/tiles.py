"""Which tiles of the matrix of queries by keys a GPU kernel visits. Worked out on the host."""

from typing import NamedTuple

import numpy as np

from rlpack.ops.runs import Runs
from rlpack.packing.arrays import Bools, Ints, boundaries

KINDS = 2
"""A strip's spans: first those in which every query sees every key, then those to be masked."""


class Spans(NamedTuple):
    """For each strip of tiles, the ranges of consecutive tiles that have any work."""

    order: Ints
    """[strips], those with the most work first, so that the kernel does not end on a long one."""
    bounds: Ints
    """[strips * KINDS + 1]: where the spans of each strip and kind begin."""
    starts: Ints
    """[spans], in tiles."""
    stops: Ints

    @classmethod
    def of(cls, some_seen: Bools, all_seen: Bools) -> "Spans":
        """From [strips, tiles] each."""
        by_kind = np.stack([all_seen, some_seen & ~all_seen], axis=1)
        chosen = by_kind.reshape(-1, by_kind.shape[-1])
        # Between a border of False on either side, each span begins and ends with one change.
        lines, edges = np.diff(chosen, axis=1, prepend=False, append=False).nonzero()
        counts = np.bincount(lines[::2], minlength=len(chosen))
        order = np.argsort(-some_seen.sum(1), kind="stable")
        return cls(order, boundaries(counts), edges[::2], edges[1::2])


def seen_tiles(runs: Runs, query_rows: int, key_rows: int) -> tuple[Bools, Bools]:
    """Classify the tiles of `query_rows` by `key_rows`.

    Returns:
        [query tiles, key tiles] each: whether a query in the tile may see a key, and whether
        every query sees every key. A tile that reaches past the last query or key is never whole.
    """
    count = len(runs.queries)
    first, stop = runs.reader_places
    first = _tiled(first, key_rows)
    stop = np.pad(stop, (0, -len(stop) % key_rows)).reshape(-1, key_rows)
    tile_start = np.arange(0, count, query_rows)[:, None]
    tile_stop = tile_start + query_rows
    earliest_reader = np.where(first < stop, first, count).min(1)
    some_seen = (earliest_reader < tile_stop) & (tile_start < stop.max(1))
    all_seen = (first.max(1) <= tile_start) & (tile_stop <= stop.min(1))
    if runs.window is None:
        return some_seen, all_seen

    positions = _tiled(runs.window.positions, key_rows)
    earliest = _tiled(runs.window.earliest, query_rows)
    # Queries after a key's last reader belong to other samples, and may look further back.
    last_reader = (stop.max(1) - 1 - tile_start).clip(0, query_rows - 1)
    furthest_back = np.take_along_axis(np.minimum.accumulate(earliest, 1), last_reader, 1)
    some_seen &= positions.max(1) >= furthest_back
    all_seen &= positions.min(1) >= earliest.max(1, keepdims=True)
    return some_seen, all_seen


def _tiled(values: Ints, rows: int) -> Ints:
    """[tiles, rows], filled up with copies of the last value."""
    return np.pad(values, (0, -len(values) % rows), "edge").reshape(-1, rows)
