"""The head's row arithmetic, in fp32, on tiles that stay in a CPU's cache.

It works in base 2, whose exponential is the quicker one.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

TILE = 2**18  # logits at a time
LN2 = math.log(2)


def _tiles(logits: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Rows, an fp32 copy of their logits, and scratch space of the same shape."""
    count, width = logits.shape
    step = max(2, TILE // width)
    copy, scratch = logits.new_empty(2, min(step, count), width, dtype=torch.float32)
    for start in range(0, count, step):
        size = min(step, count - start)
        yield (
            slice(start, start + size),
            copy[:size].copy_(logits[start : start + size]),
            scratch[:size],
        )


def row_stats(logits: Tensor, scale: Tensor) -> Tensor:
    """[3, n]: with z = scale * logits and u = z - max z, the max z, sum(exp u) and sum(u exp u)."""
    stats = logits.new_empty(3, len(logits), dtype=torch.float32)
    (top, total, moment), binary = stats, scale[:, None] / LN2
    for rows, u, e in _tiles(logits):
        torch.amax(u, 1, out=top[rows])
        u.sub_(top[rows, None]).mul_(binary[rows])
        torch.sum(torch.exp2(u, out=e), 1, out=total[rows])
        torch.sum(e.mul_(u), 1, out=moment[rows])
    top.mul_(scale)
    moment.mul_(LN2)
    return stats


def row_gradient(logits: Tensor, scale: Tensor, lse: Tensor, offset: Tensor, slope: Tensor) -> None:
    """Overwrite logits with exp(u) * (offset + slope * u), where u = scale * logits - lse."""
    shift, binary, slope = (x[:, None] for x in (lse / scale, scale / LN2, slope * LN2))
    for rows, u, p in _tiles(logits):
        torch.exp2(u.sub_(shift[rows]).mul_(binary[rows]), out=p)
        logits[rows] = u.mul_(slope[rows]).add_(offset[rows, None]).mul_(p)
