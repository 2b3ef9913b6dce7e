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

from rlpack.ops.fp8_blocks import BLOCK, quantize_blocks, scale_blocks, widen

Blocks = tuple[Tensor, Tensor]
"""E4M3 [M, K] data and its scales."""


def fp8_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x [..., in] times weight [out, in] transposed."""
    tokens = x.shape[:-1].numel()
    if tokens == 0 or tokens % BLOCK:
        raise ValueError(
            f"blockwise FP8 needs a multiple of {BLOCK} tokens, got {tokens}: pack with recipe='blockwise'"
        )
    if weight.shape[0] % 16 or weight.shape[1] % 16:
        raise ValueError(
            f"blockwise FP8 needs a weight whose sides are multiples of 16, got {tuple(weight.shape)}"
        )
    return _Linear.apply(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])


def _quantize(x: Tensor, block_rows: int) -> Blocks:
    if x.is_cuda:
        from rlpack.ops import triton_kernels

        return triton_kernels.quantize_blocks(x, block_rows)
    return quantize_blocks(x, block_rows)


def scaled_mm_arguments(a: Blocks, b: Blocks) -> tuple[Tensor, Tensor, Tensor, Any, Tensor, Any]:
    """a times b transposed, in the layouts that cuBLAS wants."""

    def column_major(x: Tensor) -> Tensor:
        return (
            x if x.stride() == (1, len(x)) else x.new_empty_strided(x.shape, (1, len(x))).copy_(x)
        )

    if len(b[1]) == len(b[0]):
        b_scale, b_recipe = b[1], F.ScalingType.BlockWise1x128
    else:
        b_scale, b_recipe = (
            F.pad(b[1], (0, -b[1].shape[1] % 4), value=1.0).T,
            F.ScalingType.BlockWise128x128,
        )
    return (
        a[0],
        b[0].T,
        column_major(a[1]),
        F.ScalingType.BlockWise1x128,
        column_major(b_scale),
        b_recipe,
    )


def _product(a: Blocks, b: Blocks, dtype: torch.dtype) -> Tensor:
    if a[0].is_cuda:
        return F.scaled_mm(*scaled_mm_arguments(a, b), output_dtype=dtype)
    x, y = (
        scale_blocks(widen(data), scale, (1 if len(scale) == len(data) else BLOCK, BLOCK))
        for data, scale in (a, b)
    )
    return (x @ y.T).to(dtype)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(_quantize(x, 1), _quantize(weight, BLOCK), x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return (
            _product(_quantize(gradient, 1), _quantize(weight.T, BLOCK), x.dtype),
            _product(_quantize(gradient.T, 1), _quantize(x.T, 1), weight.dtype),
        )
