"""Attention in plain torch, for any window, cap and dropout, on any device.

Queries go a block at a time, each over just the keys that it sees, which in a tree need not be
neighbours. The backward pass computes the scores again, so only one block's exist at a time.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlpack.ops.attention.kernel import Operands, Softmax
from rlpack.ops.runs import Runs
from rlpack.packing.arrays import Ints, upload

BLOCK_ROWS = 128
"""A small block wastes fewer masked scores. A large one takes fewer calls."""


class Block(NamedTuple):
    """Consecutive queries, and the key rows that at least one of them sees."""

    queries: slice
    keys: Tensor


def forward(operands: Operands, runs: Runs, softmax: Softmax) -> tuple[Tensor, Tensor]:
    """See `Kernel`."""
    query, key, value = _precise(*operands)
    out = query.new_empty(*query.shape[:2], value.shape[-1])
    lse = query.new_empty(query.shape[:2])
    kv_heads = key.shape[1]
    for block, bias, dropping in _steps(runs, softmax, query):
        q = _by_key_head(query[block.queries], kv_heads)
        k, v = (x[block.keys].transpose(0, 1) for x in (key, value))
        scores = _masked(_scores(q, k, softmax), bias)
        top = scores.amax(-1, keepdim=True)
        weights = scores.sub_(top).exp_()
        total = weights.sum(-1, keepdim=True)
        if dropping is not None:
            weights *= _kept(weights, softmax, dropping)
        out[block.queries] = _by_row((weights @ v).div_(total), len(bias))
        lse[block.queries] = _by_row(top + total.log(), len(bias))[..., 0]
    return out, lse


def backward(
    operands: Operands, runs: Runs, softmax: Softmax, out: Tensor, lse: Tensor, d_out: Tensor
) -> Operands:
    """See `Kernel`."""
    query, key, value, out, d_out = _precise(*operands, out, d_out)
    along_out = (d_out * out).sum(-1, keepdim=True)
    d_query = torch.empty_like(query)
    d_key = torch.zeros_like(key)
    d_value = torch.zeros_like(value)
    kv_heads = key.shape[1]
    for block, bias, dropping in _steps(runs, softmax, query):
        on_queries = (query, d_out, lse[..., None], along_out)
        q, d_o, block_lse, along = (_by_key_head(x[block.queries], kv_heads) for x in on_queries)
        k, v = (x[block.keys].transpose(0, 1) for x in (key, value))
        scores = _scores(q, k, softmax)
        weights = _masked(scores - block_lse, bias).exp_()
        d_weights = d_o @ v.mT
        used_weights = weights
        if dropping is not None:
            kept = _kept(weights, softmax, dropping)
            d_weights *= kept
            used_weights = weights * kept
        d_scores = d_weights.sub_(along).mul_(weights)
        if softmax.cap is not None:
            d_scores *= 1 - (scores / softmax.cap).square()  # the slope of tanh
        d_query[block.queries] = _by_row(d_scores @ k, len(bias))
        d_key.index_add_(0, block.keys, (d_scores.mT @ q).transpose(0, 1))
        d_value.index_add_(0, block.keys, (used_weights.mT @ d_o).transpose(0, 1))
    return Operands(d_query.mul_(softmax.scale), d_key.mul_(softmax.scale), d_value)


def blocks_of(runs: Runs, device: torch.device) -> list[Block]:
    """Cut the queries into blocks, and find each one's keys."""
    if "blocks" not in runs.kernel_state:
        count = len(runs.queries)
        cuts = [slice(row, min(row + BLOCK_ROWS, count)) for row in range(0, count, BLOCK_ROWS)]
        blocks = [Block(cut, upload(_keys_seen(runs, cut), device)) for cut in cuts]
        runs.kernel_state["blocks"] = blocks
    return runs.kernel_state["blocks"]


def _keys_seen(runs: Runs, queries: slice) -> Ints:
    first, stop = runs.reader_places
    keys = np.flatnonzero((first < queries.stop) & (stop > queries.start))
    if runs.window is None:
        return keys
    last_reader = np.minimum(stop[keys], queries.stop) - 1
    furthest_back = np.minimum.accumulate(runs.window.earliest[queries])
    return keys[runs.window.positions[keys] >= furthest_back[last_reader - queries.start]]


def _steps(
    runs: Runs, softmax: Softmax, like: Tensor
) -> Iterator[tuple[Block, Tensor, torch.Generator | None]]:
    """Each block, what masks its [queries, keys] by addition, and the generator for dropout."""
    device = like.device
    dropping = torch.Generator(device).manual_seed(softmax.seed) if softmax.dropout else None
    first, stop = (upload(places, device) for places in runs.reader_places)
    window = None if runs.window is None else [upload(array, device) for array in runs.window]
    for block in blocks_of(runs, device):
        places = torch.arange(block.queries.start, block.queries.stop, device=device)[:, None]
        sees = (first[block.keys] <= places) & (places < stop[block.keys])
        if window is not None:
            positions, earliest = window
            sees &= positions[block.keys] >= earliest[places]
        yield block, like.new_zeros(sees.shape).masked_fill_(~sees, -torch.inf), dropping


def _precise(*tensors: Tensor) -> list[Tensor]:
    return [x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors]


def _by_key_head(x: Tensor, kv_heads: int) -> Tensor:
    """[rows, heads, d] as [kv_heads, heads of a group * rows, d]: one product serves a group."""
    return x.transpose(0, 1).reshape(kv_heads, -1, x.shape[-1])


def _by_row(x: Tensor, rows: int) -> Tensor:
    """The inverse of `_by_key_head`."""
    return x.view(-1, rows, x.shape[-1]).transpose(0, 1)


def _scores(query: Tensor, key: Tensor, softmax: Softmax) -> Tensor:
    if softmax.cap is None:
        return (query * softmax.scale) @ key.mT
    scores = (query * (softmax.scale / softmax.cap)) @ key.mT
    return scores.tanh_().mul_(softmax.cap)


def _masked(scores: Tensor, bias: Tensor) -> Tensor:
    scores.view(-1, *bias.shape).add_(bias)
    return scores


def _kept(weights: Tensor, softmax: Softmax, generator: torch.Generator) -> Tensor:
    """0 for a dropped weight, and for the others what makes up for those."""
    chance = 1 - softmax.dropout
    kept = torch.empty_like(weights).bernoulli_(chance, generator=generator)
    return kept.div_(chance) if chance else kept
