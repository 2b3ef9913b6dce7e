"""The head's row arithmetic, in fp32, on tiles that stay in a CPU's cache.

It works in base 2, whose exponential is the quicker one.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

TILE = 2**18
"""The logits to work on at a time."""
MIN_TILE_ROWS = 2
LN2 = math.log(2)


def row_stats(logits: Tensor, scale: Tensor, cap: float | None = None) -> Tensor:
    """Reduce each row to the three numbers that give its log-sum-exp and its entropy.

    Args:
        logits: [n, vocabulary], in any precision.
        scale: [n] in fp32: the inverse temperatures.
        cap: If given, a logit x first becomes cap * tanh(x / cap).

    Returns:
        [3, n] in fp32. With z = scale * logits and u = z - max z, the rows are max z, sum(exp u)
        and sum(u exp u).
    """
    stats = logits.new_empty(3, len(logits), dtype=torch.float32)
    top, total, moment = stats
    base2_scale = scale[:, None] / LN2
    for rows, u, scratch in _tiles(logits, cap):
        torch.amax(u, 1, out=top[rows])
        u.sub_(top[rows, None])
        u.mul_(base2_scale[rows])
        exp_u = torch.exp2(u, out=scratch)
        torch.sum(exp_u, 1, out=total[rows])
        u_exp_u = exp_u.mul_(u)
        torch.sum(u_exp_u, 1, out=moment[rows])
    top.mul_(scale)  # the maximum was taken before scaling
    moment.mul_(LN2)  # u was in base 2
    return stats


def row_gradient(
    logits: Tensor,
    scale: Tensor,
    lse: Tensor,
    offset: Tensor,
    slope: Tensor,
    cap: float | None = None,
) -> None:
    """Overwrite the logits with exp(u) * (offset + slope * u), where u = scale * logits - lse.

    Args:
        logits: [n, vocabulary], in any precision.
        scale: [n] in fp32: the inverse temperatures.
        lse: [n] in fp32: the log-sum-exp of the scaled logits.
        offset: [n] in fp32.
        slope: [n] in fp32.
        cap: As for `row_stats`. The result is then multiplied by the cap's slope.
    """
    shift = (lse / scale)[:, None]
    base2_scale = (scale / LN2)[:, None]
    base2_slope = (slope * LN2)[:, None]
    for rows, u, scratch in _tiles(logits, cap):
        through_cap = None if cap is None else cap_slope(u, cap)
        u.sub_(shift[rows])
        u.mul_(base2_scale[rows])
        probabilities = torch.exp2(u, out=scratch)
        u.mul_(base2_slope[rows])
        u.add_(offset[rows, None])
        u.mul_(probabilities)
        if through_cap is not None:
            u.mul_(through_cap)
        logits[rows] = u


def cap_(logits: Tensor, cap: float | None) -> Tensor:
    """Apply a soft cap in place, if there is one."""
    return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)


def cap_slope(capped: Tensor, cap: float) -> Tensor:
    """The derivative of a soft cap, from its result."""
    return 1 - (capped / cap).square_()


def _tiles(logits: Tensor, cap: float | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield rows, an fp32 copy of their capped logits, and scratch space of the same shape.

    Every tile uses the same two buffers, so each overwrites the one before.
    """
    count, width = logits.shape
    tile_rows = max(MIN_TILE_ROWS, TILE // width)
    copy, scratch = logits.new_empty(2, min(tile_rows, count), width, dtype=torch.float32)
    for start in range(0, count, tile_rows):
        size = min(tile_rows, count - start)
        rows = slice(start, start + size)
        tile = copy[:size]
        tile.copy_(logits[rows])
        yield rows, cap_(tile, cap), scratch[:size]
