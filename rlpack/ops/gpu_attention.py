"""Attention over runs on a GPU, in one kernel call a layer and with no copy of shared keys.

Plain sequences in half precision go to varlen flash attention. Everything else goes to
flex_attention, under a block mask that is built on the host.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch._dynamo
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.attention.varlen import varlen_attn

from rlpack.ops.runs import Runs
from rlpack.packing.arrays import upload

TILE = 128
"""The side of a square of the block mask, in rows."""

FLASH_HEAD_WIDTHS = range(8, 257, 8)
NARROWEST_FLEX_HEAD = 16
"""Triton has no matrix product over fewer columns."""

CAUSAL_WINDOW = (-1, 0)
"""Any number of keys to the left, and none to the right."""

MOST_GRAPHS = 128
"""Each dtype, head shape and gradient mode takes a few graphs. torch's own limit is 8."""


def attention(query: Tensor, key: Tensor, value: Tensor, runs: Runs, scale: float | None) -> Tensor:
    """Attend with the quickest kernel that can run this batch.

    Args:
        query: [this rank's rows, heads, width].
        key: [all rows, kv_heads, width], where kv_heads divides heads.
        value: Of the key's shape.
        runs: Which keys each query sees.
        scale: What scores are multiplied by. None means 1 / sqrt(width).

    Returns:
        A tensor of the query's shape.
    """
    half_precision = query.itemsize == 2
    if runs.plain and half_precision and query.shape[-1] in FLASH_HEAD_WIDTHS:
        return varlen(query, key, value, runs, scale)
    return flex(query, key, value, runs, scale)


def varlen(query: Tensor, key: Tensor, value: Tensor, runs: Runs, scale: float | None) -> Tensor:
    """`attention` by flash attention, for plain runs in half precision."""
    if "bounds" not in runs.kernel_state:
        runs.kernel_state["bounds"] = _upload_int32(runs.bounds, query.device)
    bounds = runs.kernel_state["bounds"]
    longest = int(np.diff(runs.bounds).max())

    options: dict[str, Any] = {"scale": scale, "window_size": CAUSAL_WINDOW}
    if torch.__version__ >= "2.13":
        options["enable_gqa"] = True
    else:
        heads_per_key = query.shape[1] // key.shape[1]
        key = key.repeat_interleave(heads_per_key, 1)
        value = value.repeat_interleave(heads_per_key, 1)
    out: Any = varlen_attn(query, key, value, bounds, bounds, longest, longest, **options)
    return out


def flex(query: Tensor, key: Tensor, value: Tensor, runs: Runs, scale: float | None) -> Tensor:
    """`attention` by flex_attention, for any runs, dtype and head width."""
    if "mask" not in runs.kernel_state:
        runs.kernel_state["mask"] = block_mask(runs, query.device)
    width = query.shape[-1]
    out = _compiled_flex_attention()(
        _flex_operand(query),
        _flex_operand(key),
        _flex_operand(value),
        block_mask=runs.kernel_state["mask"],
        scale=width**-0.5 if scale is None else scale,
        enable_gqa=True,
        # Below 128 rows Inductor would choose its decoding kernel, which has no tile for most
        # ratios of heads.
        kernel_options={"BACKEND": "TRITON"},
    )
    return out[0].transpose(0, 1)[..., :width]


def _flex_operand(x: Tensor) -> Tensor:
    """[rows, heads, width] as [1, heads, rows, a power of two], padded with zeros.

    The kernel computes on a power of two in any case, but Inductor chooses its tiles by the width
    that it is given. Those for other widths can need more shared memory than a GPU has.
    """
    width = x.shape[-1]
    padded_width = max(NARROWEST_FLEX_HEAD, 1 << (width - 1).bit_length())
    if padded_width > width:
        x = F.pad(x, (0, padded_width - width))
    return x.transpose(0, 1)[None]


@functools.cache
def _compiled_flex_attention() -> Callable[..., Tensor]:
    with_more_graphs: Any = torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS)
    return with_more_graphs(torch.compile(flex_attention, fullgraph=True))


def block_mask(runs: Runs, device: torch.device) -> BlockMask:
    """Describe `runs` to flex_attention.

    A tile is skipped if no query in it can see a key, and unmasked if every query sees every key.

    Args:
        runs: Which keys each query sees.
        device: Where the mask's tensors go.

    Returns:
        A mask of this rank's rows by all rows, for any number of heads.
    """
    # The last tile is filled up with copies of the last query, and with keys that nothing sees.
    queries = np.pad(runs.queries, (0, -len(runs.queries) % TILE), "edge")
    reach = np.pad(runs.reach, (0, -len(runs.reach) % TILE))

    first_query = queries[::TILE, None]
    last_query = queries[TILE - 1 :: TILE, None]
    first_key = np.arange(0, len(reach), TILE)
    last_key = first_key + TILE - 1
    tile_reach = reach.reshape(-1, TILE)
    some_seen = (first_key <= last_query) & (first_query < tile_reach.max(1))
    all_seen = (last_key <= first_query) & (last_query < tile_reach.min(1))

    query_rows = _upload_int32(queries, device)
    key_reach = _upload_int32(reach, device)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query_rows[query]) & (query_rows[query] < key_reach[key])

    masked_counts, masked_tiles = _list_tiles(some_seen & ~all_seen, device)
    unmasked_counts, unmasked_tiles = _list_tiles(all_seen, device)
    return BlockMask.from_kv_blocks(
        masked_counts,
        masked_tiles,
        unmasked_counts,
        unmasked_tiles,
        BLOCK_SIZE=TILE,
        mask_mod=sees,
        seq_lengths=(len(runs.queries), len(runs.reach)),
    )


def _list_tiles(chosen: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each band of queries, the count of chosen tiles, and all tiles with those first."""
    counts = _upload_int32(chosen.sum(1), device)
    tiles = _upload_int32(np.argsort(~chosen, axis=1, kind="stable"), device)
    return counts[None, None], tiles[None, None]


def _upload_int32(array: np.ndarray, device: torch.device) -> Tensor:
    return upload(array.astype(np.int32), device)
