"""Ulysses parallelism: ranks split a micro-batch by rows, but its attention by heads."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def split_by_heads(rows: Tensor, group: dist.ProcessGroup) -> Tensor:
    """[all rows, heads / ranks, d] from each rank's consecutive [rows, heads, d]."""
    ranks = group.size()
    heads = rows.shape[1]
    if heads < ranks:  # several ranks then read one key head
        rows = rows.repeat_interleave(ranks // heads, dim=1)
    for_each_rank = rows.unflatten(1, (ranks, -1)).transpose(0, 1)
    return _Exchange.apply(for_each_rank, group).flatten(0, 1)


def split_by_rows(heads: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The inverse of `split_by_heads`."""
    for_each_rank = heads.unflatten(0, (group.size(), -1))
    return _Exchange.apply(for_each_rank, group).transpose(0, 1).flatten(1, 2)


def own_heads(per_head: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """The part of a weight [heads, ...] that goes with `split_by_heads`."""
    return per_head if group is None else per_head.chunk(group.size())[group.rank()]


class _Exchange(torch.autograd.Function):
    """Send entry i of the first axis to rank i. It is its own transpose."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        received = parts.new_empty(parts.shape)
        dist.all_to_all_single(received, parts.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(gradient, ctx.group), None
