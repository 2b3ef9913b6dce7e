"""From a packed batch's hidden states to per-token results, on the wanted rows only.

Token t is predicted from the row of token t - 1. Samples that share both rows share the
prediction, which is computed once.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rlpack.ops.head import Head
from rlpack.ops.loss_checks import checked_terms
from rlpack.ops.objective import MetricSums, Objective
from rlpack.packing.arrays import Ints, upload
from rlpack.packing.batch import Request
from rlpack.packing.packed import Packed


@dataclass(frozen=True, eq=False)
class Scores:
    """One rank's results."""

    tokens: Ints
    """[n]: the wanted tokens that this rank predicts."""
    values: Tensor
    """fp32 [outputs, n]: log-probs and entropy, or a critic's values."""
    loss: Tensor | None = None
    """This rank's part of the loss. The parts of all ranks add up to the whole."""
    metrics: MetricSums = field(default_factory=MetricSums)


def score_tokens(
    hidden: Tensor,
    weight: Tensor,
    packed: Packed,
    request: Request,
    head: Head,
    objective: Objective | None = None,
    cp_group: dist.ProcessGroup | None = None,
) -> Scores:
    """Log-probs and entropy of a micro-batch's wanted tokens.

    Args:
        hidden: [rows, H], in packed order.
        weight: [V, H], or this rank's rows of it.
        packed: The micro-batch.
        request: What to compute on its tokens.
        head: How to run the head.
        objective: If given, the result has a loss, and only that is differentiable.
        cp_group: The ranks that hold the other parts of each sample.
    """
    device = hidden.device
    tokens, rows = _predictions(packed, request)
    selected = request.select(tokens, device)

    if selected.has_token_temperatures:
        is_new = np.ones(len(tokens), bool)
    else:
        is_new = np.diff(packed.index.rows[tokens], prepend=-1) != 0
    prediction_of_token = upload(is_new.cumsum() - 1, device)
    hidden = hidden.index_select(0, upload(rows[is_new], device))
    labels = packed.token_ids[upload(tokens[is_new], device)]

    if objective is None or objective.whole_samples:
        values = head.log_probs(hidden, weight, labels, selected.temperature)
        scores = Scores(tokens, values[:, prediction_of_token])
        return _with_loss(scores, packed, request, objective, cp_group)

    first_token = np.append(np.flatnonzero(is_new), len(tokens))
    metrics = MetricSums()

    def chunk_loss(log_probs: Tensor, entropy: Tensor, chunk: slice) -> Tensor:
        span = slice(first_token[chunk.start], first_token[chunk.stop])
        outputs = torch.stack([log_probs, entropy])[:, prediction_of_token[span] - chunk.start]
        fields = {name: values[span] for name, values in selected.fields.items()}
        terms = checked_terms(objective, outputs, fields)
        metrics.add(terms.metrics)
        return _summed(terms.loss, outputs)

    loss, values = head.fused_loss(hidden, weight, labels, selected.temperature, chunk_loss)
    return Scores(tokens, values[:, prediction_of_token], loss, metrics)


def score_values(
    hidden: Tensor,
    weight: Tensor,
    packed: Packed,
    request: Request,
    objective: Objective | None = None,
    cp_group: dist.ProcessGroup | None = None,
) -> Scores:
    """A critic's value of the state before each wanted token.

    `weight` is [1, H]. The other arguments are those of `score_tokens`.
    """
    tokens, rows = _predictions(packed, request)
    states = hidden.index_select(0, upload(rows, hidden.device))
    scores = Scores(tokens, weight.float() @ states.float().T)
    return _with_loss(scores, packed, request, objective, cp_group)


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


def _predictions(packed: Packed, request: Request) -> tuple[Ints, Ints]:
    """This rank's wanted tokens, in row order, and the local row that predicts each."""
    tokens = np.flatnonzero(request.wanted)
    if packed.shared:
        tokens = tokens[packed.index.rows[tokens].argsort(kind="stable")]
    rows_on_a_rank = packed.shape[0] * packed.shape[1]
    ranks, rows = np.divmod(packed.index.places[tokens - 1], rows_on_a_rank)
    is_here = ranks == packed.cp_rank
    return tokens[is_here], rows[is_here]


def _summed(losses: Tensor, outputs: Tensor) -> Tensor:
    """The sum, tied to the outputs even if it ignores them: every rank needs a backward pass."""
    return losses.sum() + outputs[:, :0].sum()


def _with_loss(
    scores: Scores,
    packed: Packed,
    request: Request,
    objective: Objective | None,
    cp_group: dist.ProcessGroup | None,
) -> Scores:
    """Apply an objective to results that are differentiable."""
    if objective is None:
        return scores
    if objective.whole_samples:
        return _with_sample_loss(scores, packed, request, objective, cp_group)
    if len(scores.tokens) == 0:
        return Scores(scores.tokens, scores.values, scores.values.sum())
    fields = request.select(scores.tokens, scores.values.device).fields
    terms = checked_terms(objective, scores.values, fields)
    scores.metrics.add(terms.metrics)
    return Scores(scores.tokens, scores.values, _summed(terms.loss, scores.values), scores.metrics)


def _with_sample_loss(
    scores: Scores,
    packed: Packed,
    request: Request,
    objective: Objective,
    cp_group: dist.ProcessGroup | None,
) -> Scores:
    """Every context-parallel rank computes each whole loss, and differentiates its own tokens."""
    groups = [] if cp_group is None else [cp_group]
    outputs = spread(scores.tokens, scores.values, len(request.wanted), *groups)
    loss, metrics = sum_over_samples(objective, outputs, request, packed.ragged.starts)
    # Only the value is shared out, so that the ranks' losses add up as their gradients do.
    others_share = 1 - 1 / packed.index.cp
    return Scores(scores.tokens, scores.values, loss - others_share * loss.detach(), metrics)


def sum_over_samples(
    objective: Objective, outputs: Tensor, request: Request, starts: Ints
) -> tuple[Tensor, MetricSums]:
    """Call an objective on the wanted tokens of each sample that has any.

    Args:
        objective: A loss over whole samples.
        outputs: [outputs, N], for all tokens.
        request: Which of them are wanted, and their fields.
        starts: [B + 1], each sample's first token, then N.
    """
    wanted = np.flatnonzero(request.wanted)
    counts = np.diff(wanted.searchsorted(starts))
    sizes = counts[counts > 0].tolist()
    outputs = outputs[:, upload(wanted, outputs.device)]
    fields = request.select(wanted, outputs.device).fields
    field_parts = {name: values.split(sizes) for name, values in fields.items()}

    loss = outputs[:, :0].sum()  # a micro-batch of no samples needs a backward pass too
    metrics = MetricSums()
    for sample, sample_outputs in enumerate(outputs.split(sizes, dim=1)):
        sample_fields = {name: parts[sample] for name, parts in field_parts.items()}
        terms = checked_terms(objective, sample_outputs, sample_fields)
        loss = loss + terms.loss
        metrics.add(terms.metrics)
    return loss, metrics
