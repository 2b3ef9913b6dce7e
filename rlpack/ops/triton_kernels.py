# ruff: noqa: ANN001, ANN202
# mypy: disallow-untyped-defs=False
"""GPU twins of `softmax_rows` and of `fp8_blocks.quantize_blocks`, each in one pass over memory.

Triton reads annotations as compiler directives, so the kernels have no others. Offsets are 64-bit,
since a chunk can hold more than 2^31 logits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlpack.ops import fp8_blocks

COLUMNS = 4096
"""The logits of a row that a program holds at a time."""

ROWS_OF_GROUPS = 64
"""The rows that a program quantises, where each row has scales of its own."""

WARPS = 8

# A kernel can read a global only if it is a constexpr.
_BLOCK = tl.constexpr(fp8_blocks.BLOCK)
_E4M3_MAX = tl.constexpr(fp8_blocks.E4M3_MAX)
_SMALLEST_SCALE = tl.constexpr(fp8_blocks.SMALLEST_SCALE)


def row_stats(logits: Tensor, scale: Tensor, cap: float | None = None) -> Tensor:
    """Reduce each row of logits to what its log-sum-exp and entropy need.

    Args:
        logits: [n, vocabulary], with adjacent columns.
        scale: Contiguous fp32 [n], the inverse of each row's temperature.
        cap: If given, a logit x first becomes cap * tanh(x / cap).

    Returns:
        fp32 [3, n]. With z = scale * logits and u = z - max z: max z, sum(exp u), sum(u exp u).
    """
    count, width = logits.shape
    stats = logits.new_empty(3, count, dtype=torch.float32)
    grid = (count,)
    _row_stats[grid](
        logits, scale, stats, count, logits.stride(0), width, COLUMNS, cap, num_warps=WARPS
    )
    return stats


@triton.jit
def _row_stats(
    logits,
    scales,
    stats,
    count,
    stride,
    width: tl.constexpr,
    COLUMNS: tl.constexpr,
    CAP: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    row_logits = logits + row * stride
    scale = tl.load(scales + row)
    # Starting from a real logit, and not from -inf, keeps the first rescaling finite.
    top = _capped(tl.load(row_logits), CAP) * scale
    total = tl.zeros_like(top)
    moment = tl.zeros_like(top)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        inside = column < width
        z = _capped(tl.load(row_logits + column, inside, 0.0), CAP) * scale
        new_top = tl.maximum(top, tl.max(tl.where(inside, z, top)))
        u = tl.where(inside, z - new_top, 0.0)
        exp_u = tl.where(inside, tl.exp(u), 0.0)
        # Under the new top, every earlier u moves by `shift`.
        shift = top - new_top
        moment = tl.exp(shift) * (moment + shift * total) + tl.sum(exp_u * u)
        total = tl.exp(shift) * total + tl.sum(exp_u)
        top = new_top
    tl.store(stats + row, top)
    tl.store(stats + count + row, total)
    tl.store(stats + 2 * count + row, moment)


def row_gradient(
    logits: Tensor,
    scale: Tensor,
    lse: Tensor,
    offset: Tensor,
    slope: Tensor,
    cap: float | None = None,
) -> None:
    """Overwrite logits with exp(u) * (offset + slope * u), where u = scale * logits - lse.

    Args:
        logits: [n, vocabulary], with adjacent columns.
        scale: fp32 [n], the inverse of each row's temperature.
        lse: fp32 [n], the log-sum-exp of each scaled row.
        offset: fp32 [n].
        slope: fp32 [n].
        cap: As for `row_stats`. The result is then multiplied by the cap's slope.
    """
    count, width = logits.shape
    vectors = [x.contiguous() for x in (scale, lse, offset, slope)]
    grid = (count, triton.cdiv(width, COLUMNS))
    _row_gradient[grid](logits, *vectors, width, logits.stride(0), COLUMNS, cap, num_warps=WARPS)


@triton.jit
def _row_gradient(
    logits, scales, lses, offsets, slopes, width, stride, COLUMNS: tl.constexpr, CAP: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < width
    places = logits + row * stride + column
    capped = _capped(tl.load(places, inside, 0.0), CAP)
    u = capped * tl.load(scales + row) - tl.load(lses + row)
    gradient = tl.exp(u) * (tl.load(offsets + row) + tl.load(slopes + row) * u)
    if CAP is not None:
        gradient *= 1 - capped * capped / (CAP * CAP)
    tl.store(places, gradient.to(logits.dtype.element_ty), inside)


@triton.jit
def _capped(logits, CAP: tl.constexpr):
    logits = logits.to(tl.float32)
    if CAP is not None:
        logits = CAP * (2 * tl.sigmoid(logits * (2 / CAP)) - 1)  # Triton has no tanh
    return logits


def quantize_blocks(x: Tensor, block_rows: int) -> tuple[Tensor, Tensor]:
    """Quantise a matrix in blocks of `block_rows` by 128.

    Args:
        x: [M, K]. It may be a transposed view.
        block_rows: 1 or 128.

    Returns:
        Row-major E4M3 [M, K] data, and fp32 [ceil(M / block_rows), ceil(K / 128)] scales that are
        column-major, as cuBLAS reads those of 1x128 blocks.
    """
    rows, columns = x.shape
    square = block_rows == fp8_blocks.BLOCK
    program_rows = block_rows if square else ROWS_OF_GROUPS
    blocks_across = triton.cdiv(columns, fp8_blocks.BLOCK)
    blocks_down = triton.cdiv(rows, block_rows)

    data = x.new_empty(rows, columns, dtype=fp8_blocks.E4M3)
    scale = x.new_empty(blocks_across, blocks_down, dtype=torch.float32)
    grid = (triton.cdiv(rows, program_rows), blocks_across)
    _quantize[grid](
        x, data, scale, rows, columns, *x.stride(), program_rows, square, num_warps=WARPS
    )
    return data, scale.T


@triton.jit
def _quantize(
    x,
    data,
    scales,
    rows,
    columns,
    row_stride,
    column_stride,
    ROWS: tl.constexpr,
    SQUARE: tl.constexpr,
):
    down = tl.program_id(0)
    across = tl.program_id(1)
    row = (down * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (across * _BLOCK + tl.arange(0, _BLOCK)).to(tl.int64)[None, :]
    inside = (row < rows) & (column < columns)
    tile = tl.load(x + row * row_stride + column * column_stride, inside, 0.0).to(tl.float32)

    largest = tl.max(tl.abs(tile)) if SQUARE else tl.max(tl.abs(tile), 1, keep_dims=True)
    scale = tl.where(largest == 0, 1.0, tl.maximum(largest / _E4M3_MAX, _SMALLEST_SCALE))
    # A NaN must survive, so that the optimizer sees it and skips the step.
    scaled = tl.clamp(tile / scale, -_E4M3_MAX, _E4M3_MAX, propagate_nan=tl.PropagateNan.ALL)
    tl.store(data + row * columns + column, scaled.to(tl.float8e4nv), inside)
    if SQUARE:
        tl.store(scales + across * tl.num_programs(0) + down, scale)
    else:
        tl.store(scales + across.to(tl.int64) * rows + row, scale, row < rows)
