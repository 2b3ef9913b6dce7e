"""A linear layer whose three matrix products run in blockwise FP8.

Activations and gradients are scaled in groups of 128 along each product's inner dimension, and
weights in 128x128 blocks. Tokens are the inner dimension of the weight gradient, which is why
their count must be a multiple of 128. A CPU quantises alike, emulates the product, and enforces
the same shape rules.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from rlpack.errors import InputError, UnsupportedError
from rlpack.ops.fp8_blocks import BLOCK, quantize_blocks, scale_blocks, widen

Blocks = tuple[Tensor, Tensor]
"""E4M3 [M, K] data and its scales."""

SIDE_MULTIPLE = 16
"""cuBLAS reads FP8 rows 16 bytes at a time."""

SCALE_MULTIPLE = 4
"""It reads the fp32 scales of square blocks 16 bytes at a time too."""


def fp8_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply `x` by the transposed `weight`, with gradients for both.

    Args:
        x: [..., in].
        weight: [out, in].

    Returns:
        [..., out], in the dtype of `x`.

    Raises:
        InputError: The number of tokens is not a positive multiple of 128.
        UnsupportedError: A side of the weight is not a multiple of 16.
    """
    token_shape = x.shape[:-1]
    tokens = token_shape.numel()
    if tokens == 0 or tokens % BLOCK:
        raise InputError(
            f"blockwise FP8 needs a multiple of {BLOCK} tokens, got {tokens}: "
            "pack with recipe='blockwise'"
        )
    if any(side % SIDE_MULTIPLE for side in weight.shape):
        raise UnsupportedError(
            f"blockwise FP8 needs a weight whose sides are multiples of {SIDE_MULTIPLE}, "
            f"got {tuple(weight.shape)}"
        )
    out = _Linear.apply(x.flatten(0, -2), weight)
    return out.unflatten(0, token_shape)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        # Each product groups its operands along another axis, so the unquantised ones are kept.
        ctx.save_for_backward(x, weight)
        return _product(_quantize(x, 1), _quantize(weight, BLOCK), x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        x_gradient = _product(_quantize(gradient, 1), _quantize(weight.T, BLOCK), x.dtype)
        weight_gradient = _product(_quantize(gradient.T, 1), _quantize(x.T, 1), weight.dtype)
        return x_gradient, weight_gradient


def _quantize(x: Tensor, block_rows: int) -> Blocks:
    if x.is_cuda:
        from rlpack.ops import triton_kernels  # a CPU build of torch comes without Triton

        return triton_kernels.quantize_blocks(x, block_rows)
    return quantize_blocks(x, block_rows)


def _product(a: Blocks, b: Blocks, dtype: torch.dtype) -> Tensor:
    """a [M, K] times b [N, K] transposed."""
    if a[0].is_cuda:
        return F.scaled_mm(*scaled_mm_arguments(a, b), output_dtype=dtype)
    # Autograd runs a backward pass under whatever autocast its caller happens to be in.
    with torch.autocast("cpu", enabled=False):
        return (_dequantize(a) @ _dequantize(b).T).to(dtype)


def _block_rows(blocks: Blocks) -> int:
    data, scale = blocks
    return 1 if len(scale) == len(data) else BLOCK


def _dequantize(blocks: Blocks) -> Tensor:
    data, scale = blocks
    return scale_blocks(widen(data), scale, (_block_rows(blocks), BLOCK))


def scaled_mm_arguments(a: Blocks, b: Blocks) -> tuple[Tensor, Tensor, Tensor, Any, Tensor, Any]:
    """Lay out the product of `a` and the transposed `b` as cuBLAS wants it.

    Args:
        a: Row-major [M, K] data, with scales for blocks of 1x128.
        b: Row-major [N, K] data, with scales for blocks of 1x128 or 128x128.

    Returns:
        The positional arguments of `F.scaled_mm`.
    """
    a_data, a_scale = a
    b_data, b_scale = b
    a_recipe = F.ScalingType.BlockWise1x128
    b_recipe = F.ScalingType.BlockWise1x128
    if _block_rows(b) == BLOCK:
        b_recipe = F.ScalingType.BlockWise128x128
        b_scale = F.pad(b_scale, (0, -b_scale.shape[1] % SCALE_MULTIPLE), value=1.0).T
    return a_data, b_data.T, _column_major(a_scale), a_recipe, _column_major(b_scale), b_recipe


def _column_major(x: Tensor) -> Tensor:
    """torch compares the strides even of an axis of length 1, which `contiguous` would not set."""
    strides = (1, len(x))
    if x.stride() == strides:
        return x
    copy = x.new_empty_strided(x.shape, strides)
    copy.copy_(x)
    return copy
