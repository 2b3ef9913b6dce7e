"""The head's arithmetic, a chunk of rows at a time. `head` derives the formulas."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from rlpack.ops import softmax_rows
from rlpack.ops.chunks import ChunkTable

if TYPE_CHECKING:
    from rlpack.ops.head import Head

CPU_CHUNKS = ChunkTable(boundaries=(2048, 8192, 32768), chunks=(256, 512, 1024))
GPU_CHUNKS = ChunkTable(boundaries=(8192, 32768), chunks=(1024, 2048))

CPU_PRODUCT_ROWS = 2048
"""The rows of the weight's gradient that a CPU forms and adds while they are in its cache."""
NO_LOGIT = -1e30
"""The largest logit of a rank that has none. It is finite because 0 * -inf is NaN."""

Upstream = Callable[[Tensor, slice], Tensor]
"""([2, n] log-probs and entropy, their rows) -> the loss's gradient for them."""


class Sweep:
    """One pass over the rows, a chunk at a time.

    Attributes:
        group: The ranks that split the vocabulary, if there are several.
        columns: This rank's logits in a row: its part of the weight, less any padding.
        label_is_here: [N]: whether the label is one of this rank's columns.
        label_columns: [N, 1]: that column, or 0 if another rank has it.
        scale: [N] in fp32: the head's scale over the temperatures.
        cap: The soft cap on the logits before that scale.
        chunk: The rows to compute at a time.
        kernels: The row arithmetic for this device.
    """

    def __init__(
        self, head: "Head", weight: Tensor, labels: Tensor, temperature: float | Tensor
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
        self.scale = labels.new_full(labels.shape, head.scale, dtype=torch.float32) / temperature
        self.cap = None if head.cap is None else head.cap / head.scale

        table = head.chunks or (GPU_CHUNKS if weight.is_cuda else CPU_CHUNKS)
        self.chunk = table(len(labels))
        self.kernels: ModuleType = softmax_rows
        if weight.is_cuda:  # a CPU build of torch comes without Triton
            self.kernels = import_module("rlpack.ops.triton_kernels")

    def __call__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        upstream: Upstream | None = None,
        needs_grad: tuple[bool, ...] = (False, False, False),
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Score all rows. Given each chunk's upstream gradient, form the inputs' gradients too.

        Returns:
            [2, N] log-probs and entropy, and the gradients of `hidden`, `weight` and `bias` (the
            last two in fp32), each None unless `needs_grad` asks for it.
        """
        count = len(hidden)
        scores = hidden.new_empty(2, count, dtype=torch.float32)
        d_hidden = hidden.new_empty(hidden.shape) if needs_grad[0] else None
        d_weight = weight.new_zeros(weight.shape, dtype=torch.float32) if needs_grad[1] else None
        d_bias = weight.new_zeros(len(weight), dtype=torch.float32) if needs_grad[2] else None
        unpadded_weight = weight[: self.columns]
        # One buffer holds each chunk's logits, and then their gradient.
        buffer = hidden.new_empty(min(self.chunk, count), self.columns)

        # The precision of each step is chosen here, in the forward and the backward pass alike.
        with torch.autocast(hidden.device.type, enabled=False):
            for start in range(0, count, self.chunk):
                size = min(self.chunk, count - start)
                rows = slice(start, start + size)
                logits = torch.mm(hidden[rows], unpadded_weight.T, out=buffer[:size])
                if bias is not None:
                    logits += bias[: self.columns]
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
                if d_bias is not None:
                    d_bias[: self.columns] += d_logits.sum(0, dtype=torch.float32)

        if d_hidden is not None and self.group:
            dist.all_reduce(d_hidden, group=self.group)
        return scores, [d_hidden, d_weight, d_bias]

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
        label_logit = self._at_labels(logits, rows) * scale * self.label_is_here[rows]
        stats = self.kernels.row_stats(logits, scale, self.cap)
        return torch.cat([stats, label_logit[None]])

    def _at_labels(self, logits: Tensor, rows: slice) -> Tensor:
        """[n] in fp32: the labels' capped logits."""
        picked = logits.gather(1, self.label_columns[rows])[:, 0]
        return softmax_rows.cap_(picked.float(), self.cap)

    def _differentiate(
        self, logits: Tensor, rows: slice, lse: Tensor, scores: Tensor, d_scores: Tensor
    ) -> None:
        """Overwrite the logits with their gradient."""
        log_probs, entropy = scores
        scale = self.scale[rows]
        d_log_probs, d_entropy = d_scores * scale

        # The label's entry is formed apart and in fp32, where 1 - p survives a p close to 1.
        through_log_prob = -d_log_probs * log_probs.expm1()
        through_entropy = d_entropy * log_probs.exp() * (log_probs + entropy)
        at_label = through_log_prob - through_entropy
        if self.cap is not None:
            at_label *= softmax_rows.cap_slope(self._at_labels(logits, rows), self.cap)
        at_label = at_label.to(logits.dtype)

        # Away from the label, the two derivatives add up to p * (offset + slope * u).
        offset = -d_log_probs - d_entropy * entropy
        slope = -d_entropy
        self.kernels.row_gradient(logits, scale, lse, offset, slope, self.cap)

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
