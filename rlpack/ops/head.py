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
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from rlpack.errors import CallOrderError, InputError
from rlpack.ops import softmax_rows
from rlpack.ops.chunks import ChunkTable
from rlpack.packing.packed import IGNORE
from rlpack.packing.request import check_temperature

CPU_CHUNKS = ChunkTable(boundaries=(2048, 8192, 32768), chunks=(256, 512, 1024))
GPU_CHUNKS = ChunkTable(boundaries=(8192, 32768), chunks=(1024, 2048))

CPU_PRODUCT_ROWS = 2048
"""The rows of the weight's gradient that a CPU forms and adds while they are in its cache."""
NO_LOGIT = -1e30
"""The largest logit of a rank that has none. It is finite because 0 * -inf is NaN."""

ChunkLoss = Callable[[Tensor, Tensor, slice], Tensor]
"""([n] log-probs, [n] entropy, their rows) -> a scalar."""
Upstream = Callable[[Tensor, slice], Tensor]
"""([2, n] log-probs and entropy, their rows) -> the loss's gradient for them."""


class LogProbs(NamedTuple):
    """The scores of some tokens, in fp32.

    Attributes:
        log_probs: The log-probability of each token.
        entropy: The entropy of the distribution that predicts it, in the same shape.
    """

    log_probs: Tensor
    entropy: Tensor


@dataclass(frozen=True, kw_only=True)
class Head:
    """How to run an LM head. Its methods check nothing and never wait for the device.

    Attributes:
        vocab_size: Rows of the whole weight past this are padding.
        group: The ranks that split the weight's rows evenly. Hidden states and their gradient are
            whole on each.
        chunks: The rows to compute at a time. None picks a table for the device.
    """

    vocab_size: int | None = None
    group: dist.ProcessGroup | None = None
    chunks: ChunkTable | None = None

    def log_probs(
        self, hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float | Tensor
    ) -> Tensor:
        """Score the labels. The backward pass computes the logits again.

        Args:
            hidden: [N, H].
            weight: [V, H]: this rank's rows of the head.
            labels: [N], all inside the vocabulary.
            temperature: A number, or [N].

        Returns:
            [2, N]: log-probs and entropy, both differentiable.
        """
        sweep = _Sweep(self, weight, labels, temperature)
        return _Recomputed.apply(hidden, weight, sweep)

    def fused_loss(
        self,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        temperature: float | Tensor,
        loss: ChunkLoss,
    ) -> tuple[Tensor, Tensor]:
        """Score the labels, and form a loss's gradients in the same pass.

        Args:
            hidden: [N, H].
            weight: [V, H]: this rank's rows of the head.
            labels: [N], all inside the vocabulary.
            temperature: A number, or [N].
            loss: The loss of one chunk of rows.

        Returns:
            The sum of `loss` over the chunks, which can be differentiated once, and [2, N]
            detached log-probs and entropy.
        """
        sweep = _Sweep(self, weight, labels, temperature)
        # A Function is told that its inputs need gradients even under no_grad.
        if not torch.is_grad_enabled():
            hidden = hidden.detach()
            weight = weight.detach()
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
    """Compute log-probs and entropies from hidden states, without ever holding all the logits.

    Args:
        hidden: [N, H]: the input of the LM head.
        weight: [V, H]: the LM head, or this rank's rows of it, in the dtype of `hidden`.
        labels: [N] integers: the token that each row predicts. A row labelled -100 is skipped.
        temperature: What the logits are divided by: a number, or [N].
        vocab_size: Rows of the whole weight past this are padding. None means that none are.
        group: The ranks that split the weight's rows evenly. Each passes all of `hidden`, and
            gets all of its gradient.
        chunks: The rows to compute at a time. None picks a table for the device.

    Returns:
        `log_probs` and `entropy`, each [N] in fp32 and differentiable. Skipped rows hold 0.

    Raises:
        InputError: The shapes or dtypes do not match, `vocab_size` does not fit the weight, a
            label is outside the vocabulary, or a temperature is not positive and finite.
    """
    _check_operands(hidden, weight, labels)
    vocab_size = _checked_vocab_size(vocab_size, weight, group)
    host_labels = labels.cpu()
    used = host_labels != IGNORE
    _check_labels(host_labels, used, vocab_size)
    if isinstance(temperature, Tensor) and temperature.shape not in ((), labels.shape):
        raise InputError(
            f"temperature has shape {tuple(temperature.shape)}, not {tuple(labels.shape)}"
        )
    check_temperature(temperature, used.numpy())

    head = Head(vocab_size=vocab_size, group=group, chunks=chunks)
    if used.all():
        return LogProbs(*head.log_probs(hidden, weight, labels, temperature))

    rows = used.nonzero()[:, 0].to(hidden.device)
    if isinstance(temperature, Tensor) and temperature.dim() > 0:
        temperature = temperature[rows]
    scores = head.log_probs(hidden[rows], weight, labels[rows], temperature)
    zeros = scores.new_zeros(2, len(labels))
    return LogProbs(*zeros.index_copy(1, rows, scores))


def _check_operands(hidden: Tensor, weight: Tensor, labels: Tensor) -> None:
    shapes_match = (
        hidden.dim() == 2
        and weight.dim() == 2
        and hidden.shape[1] == weight.shape[1]
        and labels.shape == hidden.shape[:1]
    )
    if not shapes_match:
        shapes = ", ".join(str(tuple(x.shape)) for x in (hidden, weight, labels))
        raise InputError(
            f"hidden, weight and labels must have shapes [N, H], [V, H] and [N], got {shapes}"
        )
    if hidden.dtype != weight.dtype or labels.is_floating_point():
        raise InputError(
            f"hidden ({hidden.dtype}) and weight ({weight.dtype}) need one dtype, "
            f"labels ({labels.dtype}) integers"
        )


def _checked_vocab_size(
    vocab_size: int | None, weight: Tensor, group: dist.ProcessGroup | None
) -> int:
    ranks = group.size() if group else 1
    available = len(weight) * ranks
    if vocab_size is None:
        vocab_size = available
    if not 0 < vocab_size <= available:
        raise InputError(f"vocab_size is {vocab_size}, but the weight has {available} rows")
    return vocab_size


def _check_labels(labels: Tensor, used: Tensor, vocab_size: int) -> None:
    outside = (labels < 0) | (labels >= vocab_size)
    wrong = used & outside
    if wrong.any():
        raise InputError(f"label {int(labels[wrong][0])} is outside the vocabulary of {vocab_size}")


class _Sweep:
    """One pass over the rows, a chunk at a time.

    Attributes:
        group: The ranks that split the vocabulary, if there are several.
        columns: This rank's logits in a row: its part of the weight, less any padding.
        label_is_here: [N]: whether the label is one of this rank's columns.
        label_columns: [N, 1]: that column, or 0 if another rank has it.
        scale: [N] in fp32: the inverse temperatures.
        chunk: The rows to compute at a time.
        kernels: The row arithmetic for this device.
    """

    def __init__(
        self, head: Head, weight: Tensor, labels: Tensor, temperature: float | Tensor
    ) -> None:
        self.group = head.group if head.group and head.group.size() > 1 else None
        first_token = self.group.rank() * len(weight) if self.group else 0
        self.columns = len(weight)
        if head.vocab_size is not None:
            tokens_left = max(head.vocab_size - first_token, 0)
            self.columns = min(tokens_left, len(weight))

        label_columns = labels.long() - first_token
        self.label_is_here = (label_columns >= 0) & (label_columns < self.columns)
        self.label_columns = (label_columns * self.label_is_here)[:, None]

        if isinstance(temperature, Tensor):
            temperature = temperature.detach().to(labels.device, torch.float32)
        self.scale = labels.new_ones(len(labels), dtype=torch.float32) / temperature

        table = head.chunks or (GPU_CHUNKS if weight.is_cuda else CPU_CHUNKS)
        self.chunk = table(len(labels))
        self.kernels: ModuleType = softmax_rows
        if weight.is_cuda:  # a CPU build of torch comes without Triton
            self.kernels = import_module("rlpack.ops.triton_kernels")

    def __call__(
        self,
        hidden: Tensor,
        weight: Tensor,
        upstream: Upstream | None = None,
        needs_grad: tuple[bool, ...] = (False, False),
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Score all rows. Given each chunk's upstream gradient, form the inputs' gradients too.

        Returns:
            [2, N] log-probs and entropy, then the gradients of `hidden` and of `weight` (in fp32),
            each None unless `needs_grad` asks for it.
        """
        count = len(hidden)
        scores = hidden.new_empty(2, count, dtype=torch.float32)
        d_hidden = hidden.new_empty(hidden.shape) if needs_grad[0] else None
        d_weight = weight.new_zeros(weight.shape, dtype=torch.float32) if needs_grad[1] else None
        unpadded_weight = weight[: self.columns]
        # One buffer holds each chunk's logits, and then their gradient.
        buffer = hidden.new_empty(min(self.chunk, count), self.columns)

        # The precision of each step is chosen here, in the forward and the backward pass alike.
        with torch.autocast(hidden.device.type, enabled=False):
            for start in range(0, count, self.chunk):
                size = min(self.chunk, count - start)
                rows = slice(start, start + size)
                logits = torch.mm(hidden[rows], unpadded_weight.T, out=buffer[:size])
                chunk_scores = scores[:, rows]
                lse = self._score(logits, rows, out=chunk_scores)
                if upstream is None:
                    continue

                d_scores = upstream(chunk_scores, rows)
                if any(needs_grad) and self.columns > 0:
                    self._differentiate(logits, rows, lse, chunk_scores, d_scores)
                d_logits = logits
                if d_hidden is not None:
                    torch.mm(d_logits, unpadded_weight, out=d_hidden[rows])
                if d_weight is not None:
                    _add_product(d_weight[: self.columns], d_logits.T, hidden[rows])

        if d_hidden is not None and self.group:
            dist.all_reduce(d_hidden, group=self.group)
        return scores, d_hidden, d_weight

    def _score(self, logits: Tensor, rows: slice, out: Tensor) -> Tensor:
        """Write log-probs and entropy into `out` [2, n], and return the log-sum-exp [n]."""
        stats = self._own_stats(logits, rows)
        top, total, moment, label_logit = _combine_stats(stats, self.group) if self.group else stats
        log_total = total.log()
        out[0] = label_logit - top - log_total
        out[1] = log_total - moment / total
        return top + log_total

    def _own_stats(self, logits: Tensor, rows: slice) -> Tensor:
        """[4, n]: the three of `row_stats`, then the label's scaled logit if it is here, else 0."""
        scale = self.scale[rows]
        if self.columns == 0:  # this rank holds only padding
            stats = scale.new_zeros(4, len(scale))
            stats[0] = NO_LOGIT
            return stats
        picked = logits.gather(1, self.label_columns[rows])[:, 0]
        label_logit = picked * scale * self.label_is_here[rows]
        stats = self.kernels.row_stats(logits, scale)
        return torch.cat([stats, label_logit[None]])

    def _differentiate(
        self, logits: Tensor, rows: slice, lse: Tensor, scores: Tensor, d_scores: Tensor
    ) -> None:
        """Overwrite the logits with their gradient."""
        log_probs, entropy = scores
        scale = self.scale[rows]
        d_log_probs, d_entropy = d_scores * scale

        # Away from the label, the two derivatives above add up to p * (offset + slope * u).
        offset = -d_log_probs - d_entropy * entropy
        slope = -d_entropy
        self.kernels.row_gradient(logits, scale, lse, offset, slope)

        # The label's entry is formed apart and in fp32, where 1 - p survives a p close to 1.
        through_log_prob = -d_log_probs * log_probs.expm1()
        through_entropy = d_entropy * log_probs.exp() * (log_probs + entropy)
        at_label = (through_log_prob - through_entropy).to(logits.dtype)
        # A row whose label is on another rank points at column 0, which must keep its value.
        entries = torch.where(self.label_is_here[rows, None], at_label[:, None], logits[:, :1])
        logits.scatter_(1, self.label_columns[rows], entries)


def _combine_stats(stats: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, ...]:
    """The four numbers of each row over the whole vocabulary, from each rank's [4, n]."""
    gathered = stats.new_empty(group.size(), *stats.shape)
    dist.all_gather(list(gathered), stats, group=group)
    tops, totals, moments, label_logits = gathered.unbind(1)

    # Each rank's sums are relative to its own largest logit. Move them to the largest of all.
    top = tops.amax(0)
    shift = tops - top
    factor = shift.exp()
    total = (factor * totals).sum(0)
    moment = (factor * (moments + shift * totals)).sum(0)
    return top, total, moment, label_logits.sum(0)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, for an fp32 total and factors of any precision."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:  # a CPU has no product that accumulates into another dtype
        total_parts = total.split(CPU_PRODUCT_ROWS)
        left_parts = left.split(CPU_PRODUCT_ROWS)
        for total_part, left_part in zip(total_parts, left_parts, strict=True):
            total_part += left_part @ right


class _Recomputed(torch.autograd.Function):
    """One sweep for the scores, and another for their gradients."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, sweep: _Sweep) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.sweep = sweep
        scores, _, _ = sweep(hidden, weight)
        return scores

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_scores: Tensor) -> tuple[Tensor | None, ...]:
        def upstream(_scores: Tensor, rows: slice) -> Tensor:
            return d_scores[:, rows]

        hidden, weight = ctx.saved_tensors
        _, d_hidden, d_weight = ctx.sweep(hidden, weight, upstream, ctx.needs_input_grad)
        return d_hidden, d_weight, None


class _Fused(torch.autograd.Function):
    """One sweep for the loss and its gradients, which the backward pass only scales."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, sweep: _Sweep, loss: ChunkLoss
    ) -> tuple[Tensor, Tensor]:
        total = hidden.new_zeros((), dtype=torch.float32)

        def upstream(scores: Tensor, rows: slice) -> Tensor:
            with torch.enable_grad():
                leaf = scores.clone().requires_grad_()
                chunk_loss = loss(leaf[0], leaf[1], rows)
                total.add_(chunk_loss.detach())
                (d_scores,) = torch.autograd.grad(chunk_loss, leaf)
            return d_scores

        scores, d_hidden, d_weight = sweep(hidden, weight, upstream, ctx.needs_input_grad)
        ctx.gradients = (d_hidden, d_weight)
        ctx.mark_non_differentiable(scores)
        return total, scores

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_total: Tensor, _d_scores: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.gradients is None:
            raise CallOrderError(
                "a fused loss hands its gradients over once: it cannot be differentiated twice"
            )
        d_hidden, d_weight = ctx.gradients
        # Once nothing else refers to them, autograd adopts these tensors instead of copying them.
        ctx.gradients = None
        for gradient in (d_hidden, d_weight):
            if gradient is not None:
                gradient.mul_(d_total)
        return d_hidden, d_weight, None, None
