"""What each kind of step does at a model's head, whatever runs the model."""

from collections.abc import Callable

import torch
from torch import Tensor

from rlpack.ops.handover import State
from rlpack.ops.ledger import Ledger, SampleLoss, sample_loss
from rlpack.ops.objective import Objective
from rlpack.ops.scoring import OwnTargets, Scores, ScoreSums
from rlpack.packing.batch import Work
from rlpack.packing.pieces import Action, Step

AnyLoss = Objective | SampleLoss
Forward = Callable[[OwnTargets, Objective | None], Scores]
"""Runs the model on a step's micro-batch, and scores these targets under a loss for each token."""


class Stepper:
    """Takes the steps of one pass in their order, and adds up the results.

    Args:
        work: The pass.
        loss: None for a pass that only goes forward.
        outputs: How many numbers the head gives for a token.
        device: Where they are.
    """

    def __init__(
        self, work: Work, loss: AnyLoss | None, outputs: int, device: torch.device
    ) -> None:
        self.sums = ScoreSums(outputs, device, keeps_graphs=loss is None)
        self._has_loss = loss is not None
        self._token_loss: Objective | None = None
        self._ledger: Ledger | None = None
        if isinstance(loss, Objective) and loss.whole_samples:
            self._ledger = Ledger(work, sample_loss(loss, work), outputs, device)
        elif isinstance(loss, Objective):
            self._token_loss = loss
        elif loss is not None:
            self._ledger = Ledger(work, loss, outputs, device)

    def take(
        self, step: Step, state: State | None, own: OwnTargets, forward: Forward
    ) -> Tensor | None:
        """Run a step's forward half. Returns the scalar to differentiate now, if there is one."""
        if step.action is Action.HOLD:
            with torch.no_grad():
                # Only a loss over whole samples needs these outputs before the piece runs again.
                self._forward(own if self._ledger else own.none(), forward, None)
            return None

        if step.action is Action.RELEASE:
            assert state is not None and state.scores is not None
            scores, state.scores = state.scores, None
        else:
            scores = self._forward(own, forward, self._token_loss)
            self.sums.add(scores)

        if not self._has_loss:
            return None
        if step.action is Action.KEEP:
            assert state is not None
            state.scores = scores
            return None
        if self._ledger is None:
            return scores.loss
        loss, metrics = self._ledger.settle(step.piece)
        # Each rank that holds rows of the piece has the whole loss, and their parts must add up.
        self.sums.add_loss(loss / own.ranks, metrics)
        return self._ledger.stand_in(scores)

    def _forward(self, own: OwnTargets, forward: Forward, loss: Objective | None) -> Scores:
        scores = forward(own, loss)
        if self._ledger is not None:
            self._ledger.record(own, scores)
        return scores
