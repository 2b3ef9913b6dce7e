"""Plain softmax attention on a GPU by flex_attention, for any runs, dtype and head width."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch._dynamo
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from rlpack.ops.attention.kernel import padded_to, upload_int32
from rlpack.ops.attention.tiles import seen_tiles
from rlpack.ops.runs import Runs
from rlpack.packing.arrays import Bools

TILE = 128
"""The side of a square of the block mask, in rows."""

NARROWEST_HEAD = 16
"""Triton has no matrix product over fewer columns."""

MOST_GRAPHS = 128
"""Each dtype, head shape and gradient mode takes a few graphs. torch's own limit is 8."""


def attend(query: Tensor, key: Tensor, value: Tensor, runs: Runs, scale: float) -> Tensor:
    """See `attention`."""
    if "mask" not in runs.kernel_state:
        runs.kernel_state["mask"] = block_mask(runs, query.device)
    out = _compiled_flex_attention()(
        _operand(query),
        _operand(key),
        _operand(value),
        block_mask=runs.kernel_state["mask"],
        scale=scale,
        enable_gqa=True,
        # Below 128 rows Inductor would choose its decoding kernel, which has no tile for most
        # ratios of heads.
        kernel_options={"BACKEND": "TRITON"},
    )
    return out[0].transpose(0, 1)[..., : value.shape[-1]]


def _operand(x: Tensor) -> Tensor:
    """[rows, heads, width] as [1, heads, rows, a power of two], padded with zeros.

    The kernel computes on a power of two in any case, but Inductor chooses its tiles by the width
    that it is given. Those for other widths can need more shared memory than a GPU has.
    """
    power_of_two = 1 << (x.shape[-1] - 1).bit_length()
    padded = padded_to(max(NARROWEST_HEAD, power_of_two), x)
    return padded.transpose(0, 1)[None]


@functools.cache
def _compiled_flex_attention() -> Callable[..., Tensor]:
    with_more_graphs: Any = torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS)
    return with_more_graphs(torch.compile(flex_attention, fullgraph=True))


def block_mask(runs: Runs, device: torch.device) -> BlockMask:
    """Describe `runs`, which have no window, as a mask of this rank's rows by all rows."""
    first, stop = runs.reader_places
    key_count = len(first)
    # The last tile is filled up with keys that nothing sees.
    filling = (0, -key_count % TILE)
    first_reader = upload_int32(np.pad(first, filling), device)
    readers_stop = upload_int32(np.pad(stop, filling), device)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first_reader[key] <= query) & (query < readers_stop[key])

    some_seen, all_seen = seen_tiles(runs, TILE, TILE)
    masked_counts, masked_tiles = _list_tiles(some_seen & ~all_seen, device)
    unmasked_counts, unmasked_tiles = _list_tiles(all_seen, device)
    return BlockMask.from_kv_blocks(
        masked_counts,
        masked_tiles,
        unmasked_counts,
        unmasked_tiles,
        BLOCK_SIZE=TILE,
        mask_mod=sees,
        seq_lengths=(len(runs.queries), key_count),
    )


def _list_tiles(chosen: Bools, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each band of queries, the count of chosen tiles, and all tiles with those first."""
    counts = upload_int32(chosen.sum(1), device)
    tiles = upload_int32(np.argsort(~chosen, axis=1, kind="stable"), device)
    return counts[None, None], tiles[None, None]
