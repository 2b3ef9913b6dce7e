"""RoPE by per-token position, RMSNorm and SwiGLU.

Each saves no more than its input for the backward pass. Autograd runs that pass under whatever
autocast its caller happens to be in, so the one matrix product here turns autocast off.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlpack.errors import CallOrderError


@dataclass(frozen=True, eq=False)
class Rope:
    """A rotary position embedding.

    Attributes:
        inv_freq: [rotated dimensions / 2] in fp32. A head's further dimensions are left alone.
        scale: A factor on both cos and sin.
        interleaved: Whether a dimension is paired with its neighbour, or else with its
            counterpart in the second half.
        first: The dimensions before this one are left alone too.
    """

    inv_freq: Tensor
    scale: float = 1.0
    interleaved: bool = False
    first: int = 0

    def angles(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return cos and sin, shaped to broadcast over [*positions.shape, heads, d / 2]."""
        inv_freq = self.inv_freq.to(positions.device, non_blocking=True)
        angle = positions[..., None, None].float() * inv_freq
        cos = (angle.cos() * self.scale).to(dtype)
        sin = (angle.sin() * self.scale).to(dtype)
        return cos, sin

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotate x [..., heads, d] by the result of `angles`. Differentiable in x."""
        return _Rotate.apply(x, cos, sin, self)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, rope: Rope) -> Tensor:
        ctx.angles = (cos, sin)
        ctx.rope = rope
        pairs = cos.shape[-1]
        start = rope.first
        stop = start + 2 * pairs
        if rope.interleaved:
            first = slice(start, stop, 2)
            second = slice(start + 1, stop, 2)
        else:
            first = slice(start, start + pairs)
            second = slice(start + pairs, stop)

        # (a, b) becomes (a cos - b sin, b cos + a sin), with no temporary.
        a, b = x[..., first], x[..., second]
        out = x.new_empty(x.shape)
        new_a = torch.mul(a, cos, out=out[..., first])
        new_a.addcmul_(b, sin, value=-1)
        new_b = torch.mul(b, cos, out=out[..., second])
        new_b.addcmul_(a, sin)
        out[..., :start] = x[..., :start]
        out[..., stop:] = x[..., stop:]
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.angles
        # The transpose of a rotation is the rotation by the opposite angle.
        d_x = _Rotate.apply(gradient, cos, -sin, ctx.rope)
        return d_x, None, None, None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Divide x [..., d] by its root mean square, and multiply it by weight [d]."""
    if x.is_cuda:  # torch's own is fused on a GPU only
        return _cheap(F.rms_norm, x, weight.shape, weight, eps)
    return _cheap(_RmsNorm.apply, x, weight, eps)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        unit = x.to(torch.float32, copy=True)
        norm = torch.linalg.vector_norm(unit, dim=-1, keepdim=True)
        mean_square = norm.square() / x.shape[-1]
        inverse_rms = (mean_square + eps).rsqrt()
        ctx.save_for_backward(x, weight, inverse_rms)
        unit.mul_(inverse_rms)
        out = unit.to(x.dtype)
        out.mul_(weight)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse_rms = ctx.saved_tensors
        weight = weight.float()
        unit = x * inverse_rms
        product = gradient * unit
        d_weight = product.flatten(0, -2).sum(0)

        # Scaling x changes nothing, so the gradient loses its component along x.
        with torch.autocast(x.device.type, enabled=False):
            along_unit = (product @ weight)[..., None] / x.shape[-1]
        d_x = torch.mul(gradient, weight, out=product)
        d_x.addcmul_(unit, along_unit, value=-1)
        d_x.mul_(inverse_rms)
        return d_x, d_weight, None


def swiglu(x: Tensor, fused: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """Compute silu(gate) * up.

    Args:
        x: [..., 2 * d]: the gate, then up.
        fused: A kernel that computes the same, to use in place of rlpack's.

    Returns:
        [..., d].
    """
    return _cheap(fused or _SwiGlu.apply, x)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        gate, up = x.chunk(2, -1)
        out = F.silu(gate)
        out.mul_(up)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        gate, up = x.chunk(2, -1)
        # Both halves are formed in place, so that the result is the only allocation.
        d_x = torch.empty_like(x)
        d_gate, d_up = d_x.chunk(2, -1)
        torch.mul(gradient, up, out=d_gate)
        torch.ops.aten.silu_backward(d_gate, gate, grad_input=d_gate)
        torch.ops.aten.silu(gate, out=d_up)
        d_up.mul_(gradient)
        return d_x


def recompute_cheap_outputs() -> torch.autograd.graph.saved_tensors_hooks:
    """A context in which the outputs of `rms_norm` and `swiglu` are not kept in memory.

    Whoever saves one of them for the backward pass saves how to compute it again.
    """
    return torch.autograd.graph.saved_tensors_hooks(_save, _load)


def _save(x: Tensor) -> Callable[[], Tensor]:
    """A function that gives `x` back in the backward pass."""
    redo = getattr(x, "redo", None)
    if redo is not None:
        return redo

    kept = x.detach()
    version = x._version

    def get() -> Tensor:
        # Autograd leaves its check for in-place changes to whoever hooks its saved tensors.
        if kept._version != version:
            raise CallOrderError(
                "a tensor that the backward pass needs has been changed in place "
                "since the forward pass"
            )
        return kept

    return get


def _load(get: Callable[[], Tensor]) -> Tensor:
    return get()


def _cheap(function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """Call `function`, and note on its output how to compute it again."""
    out = function(*inputs)
    if not out.requires_grad:
        return out
    device_type = out.device.type
    autocast_enabled = torch.is_autocast_enabled(device_type)
    autocast_dtype = torch.get_autocast_dtype(device_type)

    def redo() -> Tensor:
        detached = [x.detach() if isinstance(x, Tensor) else x for x in inputs]
        # Only the forward pass's autocast gives the forward pass's result.
        with torch.autocast(device_type, autocast_dtype, autocast_enabled):
            return function(*detached)

    vars(out)["redo"] = redo
    return out
