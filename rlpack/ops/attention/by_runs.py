"""Attention on a CPU: a call of torch's flash kernel for each run, merged by log-sum-exp."""

import torch
from torch import Tensor

from rlpack.ops.attention.kernel import Operands, Softmax, cut_like, padded_to
from rlpack.ops.runs import Run, Runs

SMALL_RUN_PAIRS = 2**19
"""A run with fewer query-key pairs than this is computed in fp32, whatever its inputs."""
NO_DROPOUT = 0.0

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def forward(operands: Operands, runs: Runs, softmax: Softmax) -> tuple[Tensor, Tensor]:
    """See `Kernel`."""
    # Widening for all runs at once, where that applies, saves a copy for each of them.
    inputs = _widened(runs.runs, *_of_one_width(*operands))
    out, lse = _attend(inputs, runs.runs, softmax.scale)
    return out[..., : operands.value.shape[-1]].contiguous(), lse


def backward(
    operands: Operands, runs: Runs, softmax: Softmax, out: Tensor, lse: Tensor, d_out: Tensor
) -> Operands:
    """See `Kernel`."""
    query, key, value, out, d_out = _widened(runs.runs, *_of_one_width(*operands, out, d_out))
    d_query = query.new_zeros(query.shape)
    d_key = key.new_zeros(key.shape)
    d_value = value.new_zeros(value.shape)
    for run in runs.runs:
        on_queries = _batched(run, run.queries, d_out, query, out, lse, d_query)
        run_d_out, q, run_out, run_lse, dq = on_queries
        k, v, dk, dv = _batched(run, run.keys, key, value, d_key, d_value)
        inputs = _widened([run], run_d_out, q, k, v, run_out)
        parts = _run_gradients(inputs, run_lse, run.causal, softmax.scale)
        for total, part in zip((dq, dk, dv), parts, strict=True):
            total += part
    return cut_like(Operands(d_query, d_key, d_value), operands)


def _of_one_width(*tensors: Tensor) -> list[Tensor]:
    """Latent attention has values of another width than its keys, which the kernel refuses."""
    width = max(x.shape[-1] for x in tensors)
    return [padded_to(width, x) for x in tensors]


def _attend(operands: tuple[Tensor, ...], runs: list[Run], scale: float) -> tuple[Tensor, Tensor]:
    """The output [rows, heads, d] and its log-sum-exp [rows, heads], merged over the runs."""
    query, key, value = operands
    precise = torch.promote_types(query.dtype, torch.float32)
    # The causal runs come first. Any others are merged in, which half precision would round.
    merges = not runs[-1].causal
    out = query.new_empty(query.shape, dtype=precise if merges else query.dtype)
    lse = query.new_empty(query.shape[:2], dtype=precise)
    for run in runs:
        q, run_out, run_lse = _batched(run, run.queries, query, out, lse)
        k, v = _batched(run, run.keys, key, value)
        q, k, v = _widened([run], q, k, v)
        part, part_lse = _flash(q, k, v, NO_DROPOUT, run.causal, scale=scale)
        if run.causal:
            run_out.copy_(part)
            run_lse.copy_(part_lse)
        else:
            part_weight = (part_lse - run_lse).sigmoid()  # its share of the softmax so far
            run_out.lerp_(part.to(precise), part_weight[..., None])
            torch.logaddexp(run_lse, part_lse, out=run_lse)
    return out, lse


def _run_gradients(
    operands: tuple[Tensor, ...], lse: Tensor, causal: bool, scale: float
) -> tuple[Tensor, ...]:
    """One run's share of the gradients for its queries, keys and values."""
    d_out, q, k, v, out = operands
    count, kv_heads = k.shape[:2]
    if count > 1 or kv_heads % torch.get_num_threads() == 0:
        return _flash_backward(d_out, q, k, v, out, lse, NO_DROPOUT, causal, scale=scale)

    # The kernel gives each key head to one thread, which here would leave some idle. So the key
    # heads become the batch, and each query head gets its own view of its key head.
    d_out, q, out, lse = (x[0].unflatten(0, (kv_heads, -1)) for x in (d_out, q, out, lse))
    heads_per_key = q.shape[1]
    k, v = (x[0, :, None].expand(-1, heads_per_key, -1, -1) for x in (k, v))
    dq, dk, dv = _flash_backward(d_out, q, k, v, out, lse, NO_DROPOUT, causal, scale=scale)
    return dq.flatten(0, 1), dk.sum(1), dv.sum(1)


def _batched(run: Run, rows: slice, *tensors: Tensor) -> list[Tensor]:
    """These rows of each tensor, as views in the kernel's shape: [count, heads, length, ...]."""
    return [x[rows].unflatten(0, (run.count_, -1)).transpose(1, 2) for x in tensors]


def _widened(runs: list[Run], *tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors, in fp32 if they are in half precision and all the runs are small.

    The half-precision kernel is compiled anew for each shape, which a small run does not repay.
    """
    half_precision = tensors[0].itemsize == 2
    if half_precision and all(run.pairs < SMALL_RUN_PAIRS for run in runs):
        return tuple(x.float() for x in tensors)
    return tensors
