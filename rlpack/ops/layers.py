"""RoPE by per-token position, RMSNorm and SwiGLU, each saving no more than its input for the backward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Rope:
    inv_freq: Tensor
    """[rotated dimensions / 2] in fp32."""
    scale: float = 1.0
    interleaved: bool = False

    def angles(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """cos and sin, shaped to broadcast over [*positions.shape, heads, d / 2]."""
        angle = positions[..., None, None].float() * self.inv_freq.to(
            positions.device, non_blocking=True
        )
        return (angle.cos() * self.scale).to(dtype), (angle.sin() * self.scale).to(dtype)

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return _Rotate.apply(x, cos, sin, self.interleaved)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.angles, ctx.interleaved, half = (cos, sin), interleaved, cos.shape[-1]
        a, b = (
            (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
            if interleaved
            else (slice(half), slice(half, 2 * half))
        )
        out = x.new_empty(x.shape)
        torch.mul(x[..., a], cos, out=out[..., a]).addcmul_(x[..., b], sin, value=-1)
        torch.mul(x[..., b], cos, out=out[..., b]).addcmul_(x[..., a], sin)
        out[..., 2 * half :] = x[..., 2 * half :]
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.angles
        return _Rotate.apply(gradient, cos, -sin, ctx.interleaved), None, None, None


def recompute_cheap_outputs() -> torch.autograd.graph.saved_tensors_hooks:
    """Within this, whoever saves a norm's or SwiGLU's output for the backward pass saves how to redo it."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda x: getattr(x, "redo", None) or _keep(x), lambda get: get()
    )


def _keep(x: Tensor) -> Callable[[], Tensor]:
    """Autograd leaves its check for in-place changes to whoever hooks its saved tensors."""
    kept, version = x.detach(), x._version

    def get() -> Tensor:
        if kept._version != version:
            raise RuntimeError(
                "a tensor that the backward pass needs has been changed in place since the forward pass"
            )
        return kept

    return get


def _cheap(function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    out = function(*inputs)
    if out.requires_grad:
        vars(out)["redo"] = lambda: function(
            *(x.detach() if isinstance(x, Tensor) else x for x in inputs)
        )
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """torch's own is fused on a GPU only."""
    return (
        _cheap(F.rms_norm, x, weight.shape, weight, eps)
        if x.is_cuda
        else _cheap(_RmsNorm.apply, x, weight, eps)
    )


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        unit = x.to(torch.float32, copy=True)
        inverse = (
            torch.linalg.vector_norm(unit, dim=-1, keepdim=True).square() / x.shape[-1] + eps
        ).rsqrt()
        ctx.save_for_backward(x, weight, inverse)
        return unit.mul_(inverse).to(x.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse = ctx.saved_tensors
        unit, weight = x * inverse, weight.float()
        product = gradient * unit
        d_weight, along = product.flatten(0, -2).sum(0), (product @ weight)[..., None] / x.shape[-1]
        return (
            torch.mul(gradient, weight, out=product).addcmul_(unit, along, value=-1).mul_(inverse),
            d_weight,
            None,
        )


def swiglu(x: Tensor, fused: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """silu(gate) * up, for x = [gate, up], by a fused kernel if one is given."""
    return _cheap(fused or _SwiGlu.apply, x)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        gate, up = x.chunk(2, -1)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        d_x = torch.empty_like(x)
        (gate, up), (d_gate, d_up) = x.chunk(2, -1), d_x.chunk(2, -1)
        torch.ops.aten.silu_backward(torch.mul(gradient, up, out=d_gate), gate, grad_input=d_gate)
        torch.ops.aten.silu(gate, out=d_up).mul_(gradient)
        return d_x
