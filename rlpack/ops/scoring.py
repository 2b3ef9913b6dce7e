"""From a micro-batch's hidden states to per-token results, on the rows that predict a target.

Samples that share a prediction share its computation.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rlpack.ops.head import Head
from rlpack.ops.loss_checks import checked_terms
from rlpack.ops.objective import MetricSums, Objective
from rlpack.packing.arrays import Ints, upload
from rlpack.packing.packed import Packed
from rlpack.packing.request import Targets


@dataclass(frozen=True, eq=False)
class Scores:
    """One rank's results."""

    tokens: Ints
    """[n]: the wanted tokens that this rank predicts, by their numbers in the caller's batch."""
    values: Tensor
    """fp32 [outputs, n]: log-probs and entropy, or a critic's values."""
    loss: Tensor | None = None
    """This rank's part of the loss. The parts of all ranks add up to the whole."""
    metrics: MetricSums = field(default_factory=MetricSums)


class ScoreSums:
    """The results of a pass so far."""

    def __init__(self, outputs: int, device: torch.device, *, keeps_graphs: bool) -> None:
        self._keeps_graphs = keeps_graphs
        self._tokens = [np.zeros(0, np.int64)]
        self._values = [torch.zeros(outputs, 0, device=device)]
        self._loss = torch.zeros((), device=device)
        self._metrics = MetricSums()

    def add(self, scores: Scores) -> None:
        """Count one micro-batch."""
        self._tokens.append(scores.tokens)
        values = scores.values if self._keeps_graphs else scores.values.detach()
        self._values.append(values.to(self._loss.device))
        if scores.loss is not None:
            self.add_loss(scores.loss, scores.metrics)

    def add_loss(self, loss: Tensor, metrics: MetricSums) -> None:
        """Count a loss that came without its scores."""
        self._loss += loss.detach().to(self._loss.device)
        self._metrics.join(metrics)

    def joined(self) -> Scores:
        """All of them as one, with a detached loss."""
        values = torch.cat(self._values, dim=1)
        return Scores(np.concatenate(self._tokens), values, self._loss, self._metrics)


class OwnTargets(NamedTuple):
    """The targets that this rank predicts, with equal predictions together."""

    targets: Targets
    chosen: Ints
    """Their places in `targets`."""
    rows: Ints
    """The row of the hidden states that predicts each."""
    group: dist.ProcessGroup | None
    """The ranks that predict the others."""

    @classmethod
    def of(
        cls, targets: Targets, packed: Packed, cp_group: dist.ProcessGroup | None = None
    ) -> "OwnTargets":
        rows_on_a_rank = packed.shape[0] * packed.shape[1]
        ranks, rows = np.divmod(targets.places, rows_on_a_rank)
        chosen = np.flatnonzero(ranks == packed.cp_rank)
        if packed.shared:
            chosen = chosen[targets.predictions[chosen].argsort(kind="stable")]
        return cls(targets, chosen, rows[chosen], cp_group)

    @property
    def tokens(self) -> Ints:
        return self.targets.tokens[self.chosen]

    @property
    def ranks(self) -> int:
        """How many share the micro-batch's targets."""
        return 1 if self.group is None else self.group.size()

    def none(self) -> "OwnTargets":
        """The same micro-batch, with nothing to predict."""
        return self._replace(chosen=self.chosen[:0], rows=self.rows[:0])

    def within(self, rows: slice, group: dist.ProcessGroup) -> "OwnTargets":
        """Those that these rows predict, where the others of `group` hold the other rows."""
        is_own = (self.rows >= rows.start) & (self.rows < rows.stop)
        return OwnTargets(self.targets, self.chosen[is_own], self.rows[is_own] - rows.start, group)


def score_tokens(
    hidden: Tensor, weight: Tensor, own: OwnTargets, head: Head, objective: Objective | None = None
) -> Scores:
    """Log-probs and entropy of this rank's targets.

    Args:
        hidden: [rows, H].
        weight: [V, H], or this rank's rows of it.
        own: What to predict, and from which rows.
        head: How to run the head.
        objective: If given, the result has a loss, and only that is differentiable.
    """
    device = hidden.device
    targets = own.targets
    request = targets.request.select(own.chosen, device)
    if request.has_token_temperatures:
        is_new = np.ones(len(own.chosen), bool)
    else:
        is_new = np.diff(targets.predictions[own.chosen], prepend=-1) != 0
    prediction_of_token = upload(is_new.cumsum() - 1, device)
    hidden = hidden.index_select(0, upload(own.rows[is_new], device))
    labels = targets.labels.to(device)[upload(own.chosen[is_new], device)]

    if objective is None or objective.whole_samples:
        values = head.log_probs(hidden, weight, labels, request.temperature)
        return _with_loss(values[:, prediction_of_token], own, objective)

    first_token = np.append(np.flatnonzero(is_new), len(is_new))
    metrics = MetricSums()

    def chunk_loss(log_probs: Tensor, entropy: Tensor, chunk: slice) -> Tensor:
        span = slice(first_token[chunk.start], first_token[chunk.stop])
        outputs = torch.stack([log_probs, entropy])[:, prediction_of_token[span] - chunk.start]
        fields = {name: values[span] for name, values in request.fields.items()}
        terms = checked_terms(objective, outputs, fields)
        metrics.add(terms.metrics)
        return _summed(terms.loss, outputs)

    loss, values = head.fused_loss(hidden, weight, labels, request.temperature, chunk_loss)
    return Scores(own.tokens, values[:, prediction_of_token], loss, metrics)


def score_values(
    hidden: Tensor,
    weight: Tensor,
    own: OwnTargets,
    objective: Objective | None = None,
    bias: Tensor | None = None,
) -> Scores:
    """A critic's value of the state before each target.

    `weight` is [1, H], and `bias` [1]. The other arguments are those of `score_tokens`.
    """
    states = hidden.index_select(0, upload(own.rows, hidden.device))
    with torch.autocast(hidden.device.type, enabled=False):
        values = weight.float() @ states.float().T
    if bias is not None:
        values = values + bias
    return _with_loss(values, own, objective)


def spread(tokens: Ints, values: Tensor, count: int, *groups: dist.ProcessGroup) -> Tensor:
    """Put every rank's results in their places.

    Args:
        tokens: [n], this rank's places.
        values: [outputs, n].
        count: The number of places.
        groups: The ranks that have the other results.

    Returns:
        [outputs, count], 0 where no rank has a result. Gradients reach this rank's own values.
    """
    own = values.new_zeros(len(values), count)
    own = own.index_copy(1, upload(tokens, values.device), values)
    if all(group.size() == 1 for group in groups):
        return own
    everyone = own.detach().clone()
    for group in groups:
        dist.all_reduce(everyone, group=group)
    return everyone + (own - own.detach())


def sum_over_samples(
    objective: Objective, outputs: Tensor, fields: Mapping[str, Tensor], sample_starts: Ints
) -> tuple[Tensor, MetricSums]:
    """Call an objective on each sample that has any of the n tokens.

    Args:
        objective: A loss over whole samples.
        outputs: [outputs, n], sample after sample.
        fields: [n, ...] each.
        sample_starts: [samples + 1], each sample's first token, then n.
    """
    counts = np.diff(sample_starts)
    sizes = counts[counts > 0].tolist()
    field_parts = {name: values.split(sizes) for name, values in fields.items()}

    loss = outputs[:, :0].sum()  # a micro-batch of no samples needs a backward pass too
    metrics = MetricSums()
    for sample, sample_outputs in enumerate(outputs.split(sizes, dim=1)):
        sample_fields = {name: parts[sample] for name, parts in field_parts.items()}
        terms = checked_terms(objective, sample_outputs, sample_fields)
        loss = loss + terms.loss
        metrics.add(terms.metrics)
    return loss, metrics


def _summed(losses: Tensor, outputs: Tensor) -> Tensor:
    """The sum, tied to the outputs even if it ignores them: every rank needs a backward pass."""
    return losses.sum() + outputs[:, :0].sum()


def _with_loss(values: Tensor, own: OwnTargets, objective: Objective | None) -> Scores:
    """Apply an objective to results that are differentiable."""
    if objective is None:
        return Scores(own.tokens, values)
    if objective.whole_samples:
        return _with_sample_loss(values, own, objective)
    if len(own.chosen) == 0:
        return Scores(own.tokens, values, values.sum())
    fields = own.targets.request.select(own.chosen, values.device).fields
    terms = checked_terms(objective, values, fields)
    metrics = MetricSums()
    metrics.add(terms.metrics)
    return Scores(own.tokens, values, _summed(terms.loss, values), metrics)


def _with_sample_loss(values: Tensor, own: OwnTargets, objective: Objective) -> Scores:
    """Every context-parallel rank computes each whole loss, and differentiates its own tokens."""
    targets = own.targets
    groups = [] if own.group is None else [own.group]
    outputs = spread(own.chosen, values, len(targets.tokens), *groups)
    fields = {name: field.to(values.device) for name, field in targets.request.fields.items()}
    loss, metrics = sum_over_samples(objective, outputs, fields, targets.sample_starts)
    # Only the value is shared out, so that the ranks' losses add up as their gradients do.
    others_share = 1 - 1 / own.ranks
    return Scores(own.tokens, values, loss - others_share * loss.detach(), metrics)
