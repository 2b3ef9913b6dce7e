"""Attention over runs on a GPU, in one kernel call a layer.

Half precision goes to varlen flash attention. Where rows are shared, each stretch of queries gets a
copy of all the keys that it sees, with its own last: flash attention aligns its causal mask with
the last key. If those copies would be too many, in fp32, and under context parallelism,
flex_attention runs in its place, under a block mask that is built on the host.
"""

import functools
from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch._dynamo
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.attention.varlen import varlen_attn

from rlpack.ops.remaking import remade_for_backward, saved_for_backward
from rlpack.ops.runs import Runs
from rlpack.packing.arrays import boundaries, upload

TILE = 128
"""The side of a square of the block mask, in rows."""

FLASH_HEAD_WIDTHS = range(8, 257, 8)
NARROWEST_FLEX_HEAD = 16
"""Triton has no matrix product over fewer columns."""

CAUSAL_WINDOW = (-1, 0)
"""Any number of keys to the left, and none to the right."""

MOST_KEY_COPIES = 8
"""On average, for each key. Past this, copying them costs more than flex_attention loses."""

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
    suits_flash = query.itemsize == 2 and query.shape[-1] in FLASH_HEAD_WIDTHS
    # Context-parallel ranks gather keys in the backward pass, so all must take the same kernel.
    if suits_flash and runs.cp == 1 and _sequences(runs, query.device) is not None:
        return varlen(query, key, value, runs, scale)
    return flex(query, key, value, runs, scale)


class _Sequences(NamedTuple):
    """Runs as the sequences of varlen attention."""

    query_bounds: Tensor
    key_bounds: Tensor
    longest_query: int
    longest_key: int
    keys: Tensor | None
    """The key row to copy to each place. None if they lie right as they are."""


def _sequences(runs: Runs, device: torch.device) -> _Sequences | None:
    """None if the keys would be copied too often."""
    if "sequences" not in runs.kernel_state:
        runs.kernel_state["sequences"] = _find_sequences(runs, device)
    return runs.kernel_state["sequences"]


def _find_sequences(runs: Runs, device: torch.device) -> _Sequences | None:
    if runs.plain:
        bounds = _upload_int32(runs.bounds, device)
        longest = int(np.diff(runs.bounds).max())
        return _Sequences(bounds, bounds, longest, longest, None)

    stretches = runs.stretches()
    query_starts = [start for start, *_ in stretches]
    seen: list[list[slice]] = [[] for _ in stretches]
    for run in runs.runs:
        if not run.causal:  # such a run covers whole stretches
            first = bisect_left(query_starts, run.queries.start)
            for stretch in range(first, bisect_left(query_starts, run.queries.stop)):
                seen[stretch].append(run.keys)
    for spans, (_, size, row, _) in zip(seen, stretches, strict=True):
        spans.append(slice(row, row + size))

    key_counts = np.array([sum(span.stop - span.start for span in spans) for spans in seen])
    if key_counts.sum() > MOST_KEY_COPIES * len(runs.readers[0]):
        return None
    keys = [np.arange(span.start, span.stop) for spans in seen for span in spans]
    query_bounds = np.append(query_starts, len(runs.queries))
    return _Sequences(
        query_bounds=_upload_int32(query_bounds, device),
        key_bounds=_upload_int32(boundaries(key_counts), device),
        longest_query=int(np.diff(query_bounds).max()),
        longest_key=int(key_counts.max()),
        keys=upload(np.concatenate(keys), device),
    )


def varlen(query: Tensor, key: Tensor, value: Tensor, runs: Runs, scale: float | None) -> Tensor:
    """`attention` by flash attention, in half precision."""
    sequences = _sequences(runs, query.device)
    assert sequences is not None
    heads = query.shape[1]
    if sequences.keys is None:
        return _flash(query, _for_heads(key, heads), _for_heads(value, heads), sequences, scale)
    # The copies are made again for the backward pass, so that they never wait in memory.
    copied_key, copy_key_again = _copied(key, sequences.keys, heads)
    copied_value, copy_value_again = _copied(value, sequences.keys, heads)
    with remade_for_backward((copied_key, copy_key_again), (copied_value, copy_value_again)):
        return _flash(query, copied_key, copied_value, sequences, scale)


class _Copy(torch.autograd.Function):
    """`index_select`, with the gradients of a row's copies summed in fp32."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.index = index
        ctx.shape = rows.shape
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.index, gradient.float()), None


def _copied(rows: Tensor, index: Tensor, heads: int) -> tuple[Tensor, Callable[[], Tensor]]:
    get_rows = saved_for_backward(rows)
    copies = _for_heads(_Copy.apply(rows, index), heads)
    return copies, lambda: _for_heads(get_rows().index_select(0, index), heads)


def _varlen_groups_heads() -> bool:
    return torch.__version__ >= "2.13"


def _for_heads(rows: Tensor, heads: int) -> Tensor:
    """Keys or values as `varlen_attn` wants them for this many query heads."""
    if _varlen_groups_heads():
        return rows
    return rows.repeat_interleave(heads // rows.shape[1], 1)


def _flash(
    query: Tensor, key: Tensor, value: Tensor, sequences: _Sequences, scale: float | None
) -> Tensor:
    options: dict[str, Any] = {"scale": scale, "window_size": CAUSAL_WINDOW}
    if _varlen_groups_heads():
        options["enable_gqa"] = True
    query_bounds, key_bounds, longest_query, longest_key, _ = sequences
    out: Any = varlen_attn(
        query, key, value, query_bounds, key_bounds, longest_query, longest_key, **options
    )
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
    first, reach = runs.readers
    key_count = len(reach)
    first = np.pad(first, (0, -key_count % TILE), "edge")
    reach = np.pad(reach, (0, -key_count % TILE))

    first_query = queries[::TILE, None]
    last_query = queries[TILE - 1 :: TILE, None]
    tile_first = first.reshape(-1, TILE)
    tile_reach = reach.reshape(-1, TILE)
    some_seen = (tile_first.min(1) <= last_query) & (first_query < tile_reach.max(1))
    all_seen = (tile_first.max(1) <= first_query) & (last_query < tile_reach.min(1))

    query_rows = _upload_int32(queries, device)
    key_first = _upload_int32(first, device)
    key_reach = _upload_int32(reach, device)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key_first[key] <= query_rows[query]) & (query_rows[query] < key_reach[key])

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


def _list_tiles(chosen: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each band of queries, the count of chosen tiles, and all tiles with those first."""
    counts = _upload_int32(chosen.sum(1), device)
    tiles = _upload_int32(np.argsort(~chosen, axis=1, kind="stable"), device)
    return counts[None, None], tiles[None, None]


def _upload_int32(array: np.ndarray, device: torch.device) -> Tensor:
    return upload(array.astype(np.int32), device)
