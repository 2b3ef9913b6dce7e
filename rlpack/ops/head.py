"""Log-prob and entropy from hidden states, a chunk of rows at a time. Logits never exist whole.

With z = h W^T / temperature, u = z - logsumexp(z), p = exp(u) and entropy H = -sum(p u):

    d log_prob / dz = onehot(label) - p          dH / dz = -p (u + H)

Under autograd the backward pass computes the logits again: four matrix products. A loss that is
a sum over tokens knows each chunk's gradient at once, so `fused_loss` needs three. Everything
after the product is fp32. With a vocabulary-parallel weight the ranks exchange four numbers a row.

A scale s and a soft cap c make the logits c tanh(s x / c) = s (c/s) tanh(x / (c/s)). So the scale
joins the temperature, and only the cap needs arithmetic of its own.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from rlpack.errors import CallOrderError, InputError
from rlpack.ops.chunks import ChunkTable
from rlpack.ops.head_sweep import Sweep
from rlpack.packing.packed import IGNORE
from rlpack.packing.request import check_temperature

ChunkLoss = Callable[[Tensor, Tensor, slice], Tensor]
"""([n] log-probs, [n] entropy, their rows) -> a scalar."""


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
        bias: [V]: added to the product, for this rank's rows of the weight. It gets a gradient.
        scale: A positive factor on that sum.
        cap: If given, a scaled logit x becomes cap * tanh(x / cap), before any temperature.
    """

    vocab_size: int | None = None
    group: dist.ProcessGroup | None = None
    chunks: ChunkTable | None = None
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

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
        sweep = Sweep(self, weight, labels, temperature)
        return _Recomputed.apply(hidden, weight, self.bias, sweep)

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
        sweep = Sweep(self, weight, labels, temperature)
        # A Function is told that its inputs need gradients even under no_grad.
        operands = [hidden, weight, self.bias]
        if not torch.is_grad_enabled():
            operands = [x if x is None else x.detach() for x in operands]
        return _Fused.apply(*operands, sweep, loss)


def token_log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float | Tensor = 1.0,
    vocab_size: int | None = None,
    *,
    group: dist.ProcessGroup | None = None,
    chunks: ChunkTable | None = None,
    bias: Tensor | None = None,
    scale: float = 1.0,
    cap: float | None = None,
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
        bias: [V], for the same rows as `weight`.
        scale: A factor on the logits, as Cohere and Granite have.
        cap: If given, a scaled logit x becomes cap * tanh(x / cap), as in Gemma 2.

    Returns:
        `log_probs` and `entropy`, each [N] in fp32 and differentiable. Skipped rows hold 0.

    Raises:
        InputError: The shapes or dtypes do not match, `vocab_size` does not fit the weight, a
            label is outside the vocabulary, or a temperature, scale or cap is not positive and
            finite.
    """
    _check_operands(hidden, weight, labels)
    _check_changes(weight, bias, scale, cap)
    vocab_size = _checked_vocab_size(vocab_size, weight, group)
    host_labels = labels.cpu()
    used = host_labels != IGNORE
    _check_labels(host_labels, used, vocab_size)
    if isinstance(temperature, Tensor) and temperature.shape not in ((), labels.shape):
        raise InputError(
            f"temperature has shape {tuple(temperature.shape)}, not {tuple(labels.shape)}"
        )
    check_temperature(temperature, used.numpy())

    head = Head(vocab_size=vocab_size, group=group, chunks=chunks, bias=bias, scale=scale, cap=cap)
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


def _check_changes(weight: Tensor, bias: Tensor | None, scale: float, cap: float | None) -> None:
    if bias is not None and bias.shape != weight.shape[:1]:
        raise InputError(f"bias has shape {tuple(bias.shape)}, not ({len(weight)},)")
    for name, value in ("scale", scale), ("cap", cap):
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} must be positive and finite, got {value}")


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


class _Recomputed(torch.autograd.Function):
    """One sweep for the scores, and another for their gradients."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, sweep: Sweep
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.sweep = sweep
        scores, _ = sweep(hidden, weight, bias)
        return scores

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_scores: Tensor) -> tuple[Tensor | None, ...]:
        def upstream(_scores: Tensor, rows: slice) -> Tensor:
            return d_scores[:, rows]

        _, gradients = ctx.sweep(*ctx.saved_tensors, upstream, ctx.needs_input_grad)
        return *gradients, None


class _Fused(torch.autograd.Function):
    """One sweep for the loss and its gradients, which the backward pass only scales."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, sweep: Sweep, loss: ChunkLoss
    ) -> tuple[Tensor, Tensor]:
        total = hidden.new_zeros((), dtype=torch.float32)

        def upstream(scores: Tensor, rows: slice) -> Tensor:
            with torch.enable_grad():
                leaf = scores.clone().requires_grad_()
                chunk_loss = loss(leaf[0], leaf[1], rows)
                total.add_(chunk_loss.detach())
                (d_scores,) = torch.autograd.grad(chunk_loss, leaf)
            return d_scores

        scores, ctx.gradients = sweep(hidden, weight, bias, upstream, ctx.needs_input_grad)
        ctx.mark_non_differentiable(scores)
        return total, scores

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_total: Tensor, _d_scores: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.gradients is None:
            raise CallOrderError(
                "a fused loss hands its gradients over once: it cannot be differentiated twice"
            )
        gradients = ctx.gradients
        # Once nothing else refers to them, autograd adopts these tensors instead of copying them.
        ctx.gradients = None
        for gradient in gradients:
            if gradient is not None:
                gradient.mul_(d_total)
        return *gradients, None, None
