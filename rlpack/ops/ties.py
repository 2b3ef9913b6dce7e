"""Make a backward pass visit a tensor that the result does not depend on."""

from typing import Any

import torch
from torch import Tensor


def after(result: Tensor, other: Tensor) -> Tensor:
    """`result`, whose backward pass also sends zeros to `other`, so that its hooks run."""
    return _After.apply(result, other)


class _After(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, other: Tensor) -> Tensor:
        ctx.like = (other.shape, other.dtype, other.device)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        shape, dtype, device = ctx.like
        return gradient, torch.zeros(shape, dtype=dtype, device=device)
