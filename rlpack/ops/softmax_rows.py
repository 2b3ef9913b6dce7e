"""The head's row arithmetic, in fp32, on tiles that stay in a CPU's cache."""

from collections.abc import Iterator

import torch
from torch import Tensor

TILE = 2**18  # logits at a time


def _tiles(logits: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Rows, an fp32 copy of their logits, and scratch space of the same shape."""
    count, width = logits.shape
    step = max(2, TILE // width)
    copy, scratch = logits.new_empty(2, min(step, count), width, dtype=torch.float32)
    for start in range(0, count, step):
        size = min(step, count - start)
        yield slice(start, start + size), copy[:size].copy_(logits[start : start + size]), scratch[:size]


def row_stats(logits: Tensor, scale: Tensor) -> Tensor:
    """[3, n]: with z = scale * logits and u = z - max z, the max z, sum(exp u) and sum(u exp u)."""
    stats = logits.new_empty(3, len(logits), dtype=torch.float32)
    top, total, moment = stats
    for rows, u, e in _tiles(logits):
        torch.amax(u, 1, out=top[rows])
        u.sub_(top[rows, None]).mul_(scale[rows, None])
        torch.sum(torch.exp(u, out=e), 1, out=total[rows])
        torch.sum(e.mul_(u), 1, out=moment[rows])
    top.mul_(scale)
    return stats


def row_gradient(logits: Tensor, scale: Tensor, lse: Tensor, offset: Tensor, slope: Tensor) -> None:
    """Overwrite logits with exp(u) * (offset + slope * u), where u = scale * logits - lse."""
    for rows, u, p in _tiles(logits):
        torch.exp(u.mul_(scale[rows, None]).sub_(lse[rows, None]), out=p)
        logits[rows] = u.mul_(slope[rows, None]).add_(offset[rows, None]).mul_(p)
