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
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from rlpack.ops.runs import Runs
from rlpack.packing.arrays import upload

TILE = 128


def attention(query: Tensor, key: Tensor, value: Tensor, runs: Runs, scale: float | None) -> Tensor:
    kernel = varlen if runs.plain and query.itemsize == 2 else flex
    return kernel(query, key, value, runs, scale)


def varlen(query: Tensor, key: Tensor, value: Tensor, runs: Runs, scale: float | None) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    if "bounds" not in runs.kernel_state:
        runs.kernel_state["bounds"] = upload(runs.bounds.astype(np.int32), query.device)
    bounds, longest = runs.kernel_state["bounds"], int(np.diff(runs.bounds).max())
    options: dict[str, Any] = {"scale": scale, "window_size": (-1, 0)}
    if torch.__version__ >= "2.13":
        options["enable_gqa"] = True
    else:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    out: Any = varlen_attn(query, key, value, bounds, bounds, longest, longest, **options)
    return out


def block_mask(runs: Runs, device: torch.device) -> BlockMask:
    """A tile is skipped if no query in it can see a key, and unmasked if every query sees every key."""
    queries = np.pad(runs.queries, (0, -len(runs.queries) % TILE), "edge")
    reach = np.pad(runs.reach, (0, -len(runs.reach) % TILE))
    first_query, last_query = queries[::TILE, None], queries[TILE - 1 :: TILE, None]
    first_key, reaches = np.arange(0, len(reach), TILE), reach.reshape(-1, TILE)
    some = (first_key <= last_query) & (first_query < reaches.max(1))
    every = (first_key + TILE - 1 <= first_query) & (last_query < reaches.min(1))
    query_rows, key_reach = (upload(x.astype(np.int32), device) for x in (queries, reach))

    def sees(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= query_rows[q]) & (query_rows[q] < key_reach[k])

    def listed(tiles: np.ndarray) -> tuple[Tensor, Tensor]:
        counts, order = tiles.sum(1), np.argsort(~tiles, axis=1, kind="stable")
        return upload(counts.astype(np.int32), device)[None, None], upload(
            order.astype(np.int32), device
        )[None, None]

    lengths = len(runs.queries), len(runs.reach)
    return BlockMask.from_kv_blocks(*listed(some & ~every), *listed(every), TILE, sees, lengths)


@functools.cache
def _compiled() -> Callable[..., Tensor]:
    """Past the limit of graphs, by default 8, torch would fall back to a flex_attention that builds whole scores."""
    roomy: Any = torch._dynamo.config.patch(recompile_limit=128)
    return roomy(torch.compile(flex_attention, fullgraph=True))


def flex(query: Tensor, key: Tensor, value: Tensor, runs: Runs, scale: float | None) -> Tensor:
    if "mask" not in runs.kernel_state:
        runs.kernel_state["mask"] = block_mask(runs, query.device)
    q, k, v = (x.transpose(0, 1)[None] for x in (query, key, value))
    kernel: Any = (
        _compiled() if query.is_cuda else flex_attention
    )  # a CPU runs it only to test the mask
    return kernel(q, k, v, block_mask=runs.kernel_state["mask"], scale=scale, enable_gqa=True)[
        0
    ].transpose(0, 1)
