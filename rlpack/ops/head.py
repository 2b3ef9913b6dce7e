"""Log-prob and entropy from hidden states, a chunk of rows at a time. Logits never exist whole.

With z = h W^T / temperature, u = z - logsumexp(z), p = exp(u) and entropy H = -sum(p u):

    d log_prob / dz = onehot(label) - p          dH / dz = -p (u + H)

Under autograd the backward pass computes the logits again: four matrix products. A loss that is
a sum over tokens knows each chunk's gradient at once, so `fused_loss` needs three. Everything
after the product is fp32. With a vocabulary-parallel weight the ranks exchange four numbers a row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from rlpack.ops import softmax_rows
from rlpack.ops.chunks import ChunkTable
from rlpack.packing.batch import check_temperature
from rlpack.packing.packed import IGNORE

CPU_CHUNKS = ChunkTable((2048, 8192, 32768), (256, 512, 1024))
GPU_CHUNKS = ChunkTable((8192, 32768), (1024, 2048))

ChunkLoss = Callable[[Tensor, Tensor, slice], Tensor]
"""(log_probs, entropy, their rows) -> a scalar."""
Upstream = Callable[[Tensor, slice], Tensor]
"""([2, n] log-probs and entropy, their rows) -> the loss's gradient for them."""


class LogProbs(NamedTuple):
    log_probs: Tensor
    entropy: Tensor


@dataclass(frozen=True, kw_only=True)
class Head:
    """How to run an LM head. Its methods check nothing and never wait for the device."""

    vocab_size: int | None = None
    """Rows of the whole weight past this are padding."""
    group: dist.ProcessGroup | None = None
    """The ranks that split the weight's rows evenly. Hidden states and their gradient are whole on each."""
    chunks: ChunkTable | None = None

    def log_probs(
        self, hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float | Tensor
    ) -> Tensor:
        """[2, N]: log-probs and entropy, both differentiable."""
        return _Recomputed.apply(hidden, weight, _Sweep(self, weight, labels, temperature))

    def fused_loss(
        self,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        temperature: float | Tensor,
        loss: ChunkLoss,
    ) -> tuple[Tensor, Tensor]:
        """The differentiable sum of `loss` over the chunks, and [2, N] detached log-probs and entropy."""
        sweep = _Sweep(self, weight, labels, temperature)
        if not torch.is_grad_enabled():
            hidden, weight = hidden.detach(), weight.detach()
        return _Fused.apply(hidden, weight, sweep, loss)


def token_log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float | Tensor = 1.0,
    vocab_size: int | None = None,
    *,
    group: dist.ProcessGroup | None = None,
    chunks: ChunkTable | None = None,
) -> LogProbs:
    """fp32 [N] log-probs of `labels` and entropies, from hidden [N, H] and weight [V, H].

    Both are differentiable. Rows labelled -100 are not computed and give 0. `temperature` is a
    number or [N]. The other arguments are those of `Head`.
    """
    if (
        hidden.dim() != 2
        or weight.dim() != 2
        or hidden.shape[1] != weight.shape[1]
        or labels.shape != hidden.shape[:1]
    ):
        shapes = ", ".join(str(tuple(x.shape)) for x in (hidden, weight, labels))
        raise ValueError(
            f"hidden, weight and labels must have shapes [N, H], [V, H] and [N], got {shapes}"
        )
    if hidden.dtype != weight.dtype or labels.is_floating_point():
        raise ValueError(
            f"hidden ({hidden.dtype}) and weight ({weight.dtype}) need one dtype, labels ({labels.dtype}) integers"
        )
    available = len(weight) * (group.size() if group else 1)
    vocab_size = available if vocab_size is None else vocab_size
    if not 0 < vocab_size <= available:
        raise ValueError(f"vocab_size is {vocab_size}, but the weight has {available} rows")
    on_host = labels.cpu()
    used = on_host != IGNORE
    if (wrong := used & ((on_host < 0) | (on_host >= vocab_size))).any():
        raise ValueError(
            f"label {int(on_host[wrong][0])} is outside the vocabulary of {vocab_size}"
        )
    if isinstance(temperature, Tensor) and temperature.shape not in ((), labels.shape):
        raise ValueError(
            f"temperature has shape {tuple(temperature.shape)}, not {tuple(labels.shape)}"
        )
    check_temperature(temperature, used.numpy())

    head = Head(vocab_size=vocab_size, group=group, chunks=chunks)
    if used.all():
        return LogProbs(*head.log_probs(hidden, weight, labels, temperature))
    rows = used.nonzero()[:, 0].to(hidden.device)
    if isinstance(temperature, Tensor) and temperature.dim():
        temperature = temperature[rows]
    values = head.log_probs(hidden[rows], weight, labels[rows], temperature)
    return LogProbs(*values.new_zeros(2, len(labels)).index_copy(1, rows, values))


class _Sweep:
    """One pass over the rows, which also forms the gradients if it is told each chunk's upstream one."""

    def __init__(
        self, head: Head, weight: Tensor, labels: Tensor, temperature: float | Tensor
    ) -> None:
        self.group = head.group if head.group and head.group.size() > 1 else None
        first = self.group.rank() * len(weight) if self.group else 0
        self.columns = (
            len(weight)
            if head.vocab_size is None
            else min(max(head.vocab_size - first, 0), len(weight))
        )
        labels = labels.long() - first
        self.here = (labels >= 0) & (labels < self.columns)
        self.labels = (labels * self.here)[:, None]
        if isinstance(temperature, Tensor):
            temperature = temperature.detach().to(labels.device, torch.float32)
        self.scale = labels.new_ones(len(labels), dtype=torch.float32) / temperature
        self.step = (head.chunks or (GPU_CHUNKS if weight.is_cuda else CPU_CHUNKS))(len(labels))
        self.kernels = (
            import_module("rlpack.ops.triton_kernels") if weight.is_cuda else softmax_rows
        )

    def __call__(
        self,
        hidden: Tensor,
        weight: Tensor,
        upstream: Upstream | None = None,
        needs: tuple[bool, ...] = (False, False),
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        values = hidden.new_empty(2, len(hidden), dtype=torch.float32)
        d_hidden = hidden.new_empty(hidden.shape) if needs[0] else None
        d_weight = weight.new_zeros(weight.shape, dtype=torch.float32) if needs[1] else None
        used = weight[: self.columns]
        buffer = hidden.new_empty(min(self.step, len(hidden)), self.columns)
        with torch.autocast(hidden.device.type, enabled=False):
            for start in range(0, len(hidden), self.step):
                rows = slice(start, min(start + self.step, len(hidden)))
                logits = torch.mm(hidden[rows], used.T, out=buffer[: rows.stop - start])
                lse = self._score(logits, rows, out=values[:, rows])
                if upstream is not None:
                    gradient = upstream(values[:, rows], rows)
                    if any(needs) and self.columns:
                        self._differentiate(logits, rows, lse, values[:, rows], gradient)
                if d_hidden is not None:
                    torch.mm(logits, used, out=d_hidden[rows])
                if d_weight is not None:
                    _add_product(d_weight[: self.columns], logits.T, hidden[rows])
        if d_hidden is not None and self.group:
            dist.all_reduce(d_hidden, group=self.group)
        return values, d_hidden, d_weight

    def _score(self, logits: Tensor, rows: slice, out: Tensor) -> Tensor:
        scale = self.scale[rows]
        if self.columns:
            picked = logits.gather(1, self.labels[rows])[:, 0] * scale * self.here[rows]
            stats = torch.cat([self.kernels.row_stats(logits, scale), picked[None]])
        else:  # this rank holds only padding
            stats = scale.new_zeros(4, len(scale))
            stats[0] = -1e30
        top, total, moment, picked = self._combine(stats, self.group) if self.group else stats
        out[0] = picked - top - total.log()
        out[1] = total.log() - moment / total
        return top + total.log()

    @staticmethod
    def _combine(stats: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, ...]:
        gathered = stats.new_empty(group.size(), *stats.shape)
        dist.all_gather(list(gathered), stats, group=group)
        tops, totals, moments, picked = gathered.unbind(1)
        top = tops.amax(0)
        below = tops - top
        return (
            top,
            (below.exp() * totals).sum(0),
            (below.exp() * (moments + below * totals)).sum(0),
            picked.sum(0),
        )

    def _differentiate(
        self, logits: Tensor, rows: slice, lse: Tensor, values: Tensor, gradient: Tensor
    ) -> None:
        """Turn the logits into their gradient. The label's entry is formed in fp32, where 1 - p survives."""
        (log_probs, entropy), scale, labels = values, self.scale[rows], self.labels[rows]
        d_log_probs, d_entropy = gradient * scale
        self.kernels.row_gradient(
            logits, scale, lse, -d_log_probs - d_entropy * entropy, -d_entropy
        )
        at_label = -d_log_probs * log_probs.expm1() - d_entropy * log_probs.exp() * (
            log_probs + entropy
        )
        logits.scatter_(
            1,
            labels,
            at_label.to(logits.dtype)[:, None].where(self.here[rows, None], logits[:, :1]),
        )


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b, for an fp32 total and factors of any precision."""
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif total.is_cuda:
        torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
    else:  # a CPU adds each part of the product while it is in cache
        for part, rows in zip(total.split(2048), a.split(2048), strict=True):
            part += rows @ b


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, sweep: _Sweep) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.sweep = sweep
        return sweep(hidden, weight)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _, d_hidden, d_weight = ctx.sweep(
            *ctx.saved_tensors, lambda _, rows: gradient[:, rows], ctx.needs_input_grad
        )
        return d_hidden, d_weight, None


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, sweep: _Sweep, loss: ChunkLoss
    ) -> tuple[Tensor, Tensor]:
        total = hidden.new_zeros((), dtype=torch.float32)

        def upstream(values: Tensor, rows: slice) -> Tensor:
            with torch.enable_grad():
                values = values.clone().requires_grad_()
                part = loss(values[0], values[1], rows)
                total.add_(part.detach())
                return torch.autograd.grad(part, values)[0]

        values, *ctx.gradients = sweep(hidden, weight, upstream, ctx.needs_input_grad)
        ctx.mark_non_differentiable(values)
        return total, values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.gradients is None:
            raise RuntimeError(
                "a fused loss hands its gradients over once: it cannot be differentiated twice"
            )
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if g is None else g.mul_(scale) for g in gradients), None, None
