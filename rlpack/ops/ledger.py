"""A loss over whole samples in one pass, though a sample's rows lie in several pieces.

A piece goes forward before the pieces below it, and backward after them. So when the piece that
holds a sample's end is about to go backward, all outputs of that sample are known, and none of its
rows has gone backward yet. That is when its loss is taken. The slopes wait here for their pieces.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rlpack.ops.loss_checks import slopes_of
from rlpack.ops.objective import MetricSums, Objective
from rlpack.ops.scoring import OwnTargets, Scores, spread, sum_over_samples
from rlpack.packing.arrays import Ints, boundaries, upload
from rlpack.packing.batch import Work
from rlpack.packing.pieces import Piece

SampleLoss = Callable[[Ints, Tensor], tuple[Tensor, MetricSums]]
"""From some samples and [outputs, all their tokens], to the sum of their losses."""


class Ledger:
    """The outputs and the slopes of one pass so far.

    Args:
        work: The pass.
        loss: It is called once on each sample, in any company.
        outputs: How many numbers the head gives for a token.
        device: Where they are.
    """

    def __init__(self, work: Work, loss: SampleLoss, outputs: int, device: torch.device) -> None:
        self._work = work
        self._loss = loss
        self._outputs = torch.zeros(outputs, len(work.batch.ids), device=device)
        self._slopes = torch.zeros_like(self._outputs)
        self._ends = np.zeros(len(work.samples), np.int64)
        for _, piece, _ in work.steps:
            np.maximum.at(self._ends, piece.samples, piece.starts + piece.lengths)

    def record(self, own: OwnTargets, scores: Scores) -> None:
        """Note a forward pass. Every rank that holds rows of the piece must call this."""
        tokens = own.targets.tokens
        groups = [] if own.group is None else [own.group]
        values = spread(own.chosen, scores.values.detach(), len(tokens), *groups)
        self._outputs[:, upload(tokens, values.device)] = values

    @torch.enable_grad()
    def settle(self, piece: Piece) -> tuple[Tensor, MetricSums]:
        """The detached loss and the metrics of the samples that end in this piece."""
        device = self._outputs.device
        ends_here = piece.starts + piece.lengths == self._ends[piece.samples]
        samples = self._work.samples[piece.samples[ends_here]]
        if len(samples) == 0:
            return torch.zeros((), device=device), MetricSums()
        tokens = upload(self._work.batch.tokens_of(samples), device)
        outputs = self._outputs[:, tokens].requires_grad_()
        loss, metrics = self._loss(samples, outputs)
        self._slopes[:, tokens] = slopes_of(loss, outputs)
        return loss.detach(), metrics

    def stand_in(self, scores: Scores) -> Tensor:
        """A scalar that has the loss's gradient for these scores, once their piece is settled."""
        slopes = self._slopes[:, upload(scores.tokens, self._slopes.device)]
        return (scores.values * slopes).sum()


def sample_loss(objective: Objective, work: Work) -> SampleLoss:
    """An objective over whole samples, with the fields of this pass."""

    def loss(samples: Ints, outputs: Tensor) -> tuple[Tensor, MetricSums]:
        tokens = work.batch.tokens_of(samples)
        wanted = np.flatnonzero(work.request.wanted[tokens])
        fields = work.request.select(tokens[wanted], outputs.device).fields
        sample_starts = wanted.searchsorted(boundaries(work.batch.lengths[samples]))
        wanted_outputs = outputs[:, upload(wanted, outputs.device)]
        return sum_over_samples(objective, wanted_outputs, fields, sample_starts)

    return loss
