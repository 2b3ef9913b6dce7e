"""Attention over runs, by the kernel that suits the device and the layer.

On a GPU, a plain softmax runs in one of torch's own kernels: `by_varlen`, or else `by_flex`.
Everything else runs in one of three that return the output with its log-sum-exp:

- `by_tiles`, in Triton, on a GPU;
- `by_runs`, on a CPU, by torch's flash kernel;
- `by_blocks`, in plain torch, for dropout anywhere and for windows and soft caps on a CPU.

Given the final output and log-sum-exp, a backward kernel returns the exact gradient for its keys,
whatever else took part in the softmax. So a sink is merged in here, and no kernel knows of it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rlpack.ops.attention import by_blocks, by_runs
from rlpack.ops.attention.kernel import Kernel, Operands, Softmax
from rlpack.ops.runs import Runs

__all__ = ["attention"]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    runs: Runs,
    scale: float | None = None,
    *,
    cap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attend from this rank's rows to the keys that each of them sees. Differentiable.

    Args:
        query: [this rank's rows, heads, d].
        key: [all rows, kv_heads, d], where kv_heads divides heads.
        value: [all rows, kv_heads, any width].
        runs: Which keys each query sees.
        scale: The factor on the scores. None means 1 / sqrt(d).
        cap: If given, a scaled score s becomes cap * tanh(s / cap).
        sinks: [heads]: a score that takes part in every softmax, and has no value.
        dropout: The chance that an attention weight is dropped.

    Returns:
        [this rank's rows, heads, the values' width], in the dtype of `query`.
    """
    if scale is None:
        scale = query.shape[-1] ** -0.5
    has_plain_softmax = cap is None and sinks is None and not dropout
    is_plain = has_plain_softmax and runs.window is None and value.shape == key.shape
    if is_plain and _is_on_gpu(query):
        from rlpack.ops.attention import by_flex, by_varlen  # only a GPU needs their imports

        attend = by_varlen.attend if by_varlen.can_run(query, runs) else by_flex.attend
        return attend(query, key, value, runs, scale)

    softmax = Softmax.of(scale, cap, dropout)
    kernel = _kernel_for(Operands(query, key, value), runs, softmax)
    return _Attention.apply(query, key, value, sinks, kernel, runs, softmax)


def _is_on_gpu(x: Tensor) -> bool:
    return x.is_cuda


def _kernel_for(operands: Operands, runs: Runs, softmax: Softmax) -> Kernel:
    if softmax.dropout:
        return by_blocks
    if _is_on_gpu(operands.query):
        from rlpack.ops.attention import by_tiles  # only a GPU has Triton

        return by_tiles if by_tiles.can_run(operands) else by_blocks
    if runs.window is None and softmax.cap is None:
        return by_runs
    return by_blocks


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        kernel: Kernel,
        runs: Runs,
        softmax: Softmax,
    ) -> Tensor:
        with torch.autocast(query.device.type, enabled=False):
            out, lse = kernel.forward(Operands(query, key, value), runs, softmax)
        if sinks is not None:
            keys_share = (lse - sinks).sigmoid()
            out.mul_(keys_share[..., None])
            lse = torch.logaddexp(lse, sinks.to(lse.dtype))
        out = out.to(query.dtype)
        ctx.save_for_backward(query, key, value, sinks, out, lse)
        ctx.how = (kernel, runs, softmax)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, out, lse = ctx.saved_tensors
        kernel, runs, softmax = ctx.how
        operands = Operands(query, key, value)
        # Autograd runs a backward pass under whatever autocast its caller happens to be in.
        with torch.autocast(query.device.type, enabled=False):
            gradients = kernel.backward(operands, runs, softmax, out, lse, d_out.contiguous())
        d_sinks = None
        if sinks is not None and sinks.requires_grad:
            # A sink's weight is taken from all of the output alike.
            along_out = (d_out.to(lse.dtype) * out).sum(-1)
            sinks_share = (sinks - lse).exp()
            d_sinks = -(sinks_share * along_out).sum(0)
        return *gradients, d_sinks, None, None, None
