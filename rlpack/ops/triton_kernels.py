# ruff: noqa: ANN001, ANN202
# mypy: disallow-untyped-defs=False
"""GPU twins of `softmax_rows` and of `fp8_blocks.quantize_blocks`, each in one pass over memory.

Triton reads annotations as compiler directives, so the kernels have no others. Offsets are 64-bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlpack.ops.fp8_blocks import BLOCK, E4M3

COLUMNS = 4096


@triton.jit
def _row_stats(logits, scales, stats, count, stride, width: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    scale = tl.load(scales + row)
    top = tl.load(logits + row * stride).to(tl.float32) * scale
    total, moment = tl.zeros_like(top), tl.zeros_like(top)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        inside = column < width
        z = tl.load(logits + row * stride + column, inside, 0.0).to(tl.float32) * scale
        new_top = tl.maximum(top, tl.max(tl.where(inside, z, top)))
        u = tl.where(inside, z - new_top, 0.0)
        e = tl.where(inside, tl.exp(u), 0.0)
        below = top - new_top
        moment = tl.exp(below) * (moment + below * total) + tl.sum(e * u)
        total = tl.exp(below) * total + tl.sum(e)
        top = new_top
    tl.store(stats + row, top)
    tl.store(stats + count + row, total)
    tl.store(stats + 2 * count + row, moment)


def row_stats(logits: Tensor, scale: Tensor) -> Tensor:
    stats = logits.new_empty(3, len(logits), dtype=torch.float32)
    _row_stats[(len(logits),)](
        logits, scale, stats, len(logits), logits.stride(0), logits.shape[1], COLUMNS, num_warps=8
    )
    return stats


@triton.jit
def _row_gradient(logits, scales, lses, offsets, slopes, width, stride, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    at = logits + row * stride + column
    u = tl.load(at, column < width, 0.0).to(tl.float32) * tl.load(scales + row) - tl.load(
        lses + row
    )
    gradient = tl.exp(u) * (tl.load(offsets + row) + tl.load(slopes + row) * u)
    tl.store(at, gradient.to(logits.dtype.element_ty), column < width)


def row_gradient(logits: Tensor, scale: Tensor, lse: Tensor, offset: Tensor, slope: Tensor) -> None:
    count, width = logits.shape
    vectors = (x.contiguous() for x in (scale, lse, offset, slope))
    _row_gradient[count, triton.cdiv(width, COLUMNS)](
        logits, *vectors, width, logits.stride(0), COLUMNS, num_warps=8
    )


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
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * 128 + tl.arange(0, 128)).to(tl.int64)[None, :]
    inside = (row < rows) & (column < columns)
    tile = tl.load(x + row * row_stride + column * column_stride, inside, 0.0).to(tl.float32)
    largest = tl.max(tl.abs(tile)) if SQUARE else tl.max(tl.abs(tile), 1, keep_dims=True)
    scale = tl.where(largest == 0, 1.0, tl.maximum(largest / 448.0, 1e-30))
    scaled = tl.clamp(tile / scale, -448.0, 448.0, propagate_nan=tl.PropagateNan.ALL)
    tl.store(data + row * columns + column, scaled.to(tl.float8e4nv), inside)
    if SQUARE:  # scales are column-major
        tl.store(scales + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), scale)
    else:
        tl.store(scales + tl.program_id(1).to(tl.int64) * rows + row, scale, row < rows)


def quantize_blocks(x: Tensor, block_rows: int) -> tuple[Tensor, Tensor]:
    """`x` may be a transposed view: the data comes out row-major all the same."""
    (rows, columns), square = x.shape, block_rows == BLOCK
    step = BLOCK if square else 64
    data = x.new_empty(rows, columns, dtype=E4M3)
    scale = x.new_empty(
        triton.cdiv(columns, BLOCK), triton.cdiv(rows, block_rows), dtype=torch.float32
    )
    _quantize[triton.cdiv(rows, step), len(scale)](
        x, data, scale, rows, columns, *x.stride(), step, square, num_warps=8
    )
    return data, scale.T
