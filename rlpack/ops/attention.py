"""Attention over runs. Keys and values are never copied for the samples that share them.

On a CPU each run is one call of torch's flash kernel, and results are merged through their
log-sum-exp. The backward kernel, given the merged output and log-sum-exp, returns each run's
exact share of the gradient.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rlpack.ops.runs import Run, Runs


def attention(
    query: Tensor, key: Tensor, value: Tensor, runs: Runs, scale: float | None = None
) -> Tensor:
    """query [this rank's rows, heads, d] over key and value [all rows, kv_heads, d]."""
    if query.is_cuda:
        from rlpack.ops import gpu_attention

        return gpu_attention.attention(query, key, value, runs, scale)
    return _CpuAttention.apply(query, key, value, runs.runs, scale)


def _batched(run: Run, rows: slice, *tensors: Tensor) -> list[Tensor]:
    """Views of shape [count, heads, length, ...]."""
    return [x[rows].unflatten(0, (run.count_, -1)).transpose(1, 2) for x in tensors]


def _operands(runs: list[Run], *tensors: Tensor) -> tuple[Tensor, ...]:
    """In fp32 if all runs are small: the half-precision kernel is compiled anew for each shape."""
    small = all(
        (run.queries.stop - run.queries.start) * (run.keys.stop - run.keys.start) < 2**19
        for run in runs
    )
    return tuple(x.float() for x in tensors) if small and tensors[0].itemsize == 2 else tensors


def _backward(
    operands: tuple[Tensor, ...], lse: Tensor, causal: bool, scale: float | None
) -> tuple[Tensor, ...]:
    """The kernel gives each key head to one thread. If that would idle some, each query head counts as one."""
    d, q, k, v, o = operands
    kernel, kv_heads = (
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward,
        k.shape[1],
    )
    if len(q) > 1 or kv_heads % torch.get_num_threads() == 0:
        return kernel(d, q, k, v, o, lse, 0.0, causal, scale=scale)
    d, q, o, lse = (x[0].unflatten(0, (kv_heads, -1)) for x in (d, q, o, lse))
    k, v = (x[0, :, None].expand(-1, q.shape[1], -1, -1) for x in (k, v))
    dq, dk, dv = kernel(d, q, k, v, o, lse, 0.0, causal, scale=scale)
    return dq.flatten(0, 1), dk.sum(1), dv.sum(1)


class _CpuAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, runs: list[Run], scale: float | None
    ) -> Tensor:
        inputs, (query, key, value) = (query, key, value), _operands(runs, query, key, value)
        precise = torch.promote_types(query.dtype, torch.float32)
        out = query.new_empty(query.shape, dtype=query.dtype if runs[-1].causal else precise)
        lse = query.new_empty(query.shape[:2], dtype=precise)
        for run in runs:
            q, run_out, run_lse = _batched(run, run.queries, query, out, lse)
            part, part_lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *_operands([run], q, *_batched(run, run.keys, key, value)),
                0.0,
                run.causal,
                scale=scale,
            )
            if run.causal:
                run_out.copy_(part)
                run_lse.copy_(part_lse)
            else:
                run_out.lerp_(part.to(precise), (part_lse - run_lse).sigmoid()[..., None])
                torch.logaddexp(run_lse, part_lse, out=run_lse)
        out = out.to(inputs[0].dtype)
        ctx.save_for_backward(*inputs, out, lse)
        ctx.runs, ctx.scale = runs, scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        *saved, lse = ctx.saved_tensors
        query, key, value, out, d_out = _operands(ctx.runs, *saved, d_out.contiguous())
        d_query, d_key, d_value = (x.new_zeros(x.shape) for x in (query, key, value))
        for run in ctx.runs:
            d, q, o, run_lse, dq = _batched(run, run.queries, d_out, query, out, lse, d_query)
            k, v, dk, dv = _batched(run, run.keys, key, value, d_key, d_value)
            parts = _backward(_operands([run], d, q, k, v, o), run_lse, run.causal, ctx.scale)
            for total, part in zip((dq, dk, dv), parts, strict=True):
                total += part
        return d_query, d_key, d_value, None, None
