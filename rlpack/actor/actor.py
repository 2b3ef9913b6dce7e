"""The actor and the critic: Megatron models that take whole mini-batches.

Every rank is given the same mini-batch and derives the same plan from it, so bad input fails on
all of them before any collective. Each runs its own micro-batches, and receives the whole result.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from torch import Tensor

from rlpack.actor.packed_model import PackedModel
from rlpack.actor.parallel import current_device
from rlpack.ops.head import Head, LogProbs
from rlpack.ops.objective import KnownSlopes, Loss, LossFunction, Objective, as_objective
from rlpack.ops.scoring import OwnTargets, Scores, score_tokens, score_values, spread
from rlpack.ops.whole_loss import WholeLoss
from rlpack.packing.batch import Batch, Work
from rlpack.packing.ragged import Ragged
from rlpack.packing.request import Request, check_ids


class Actor(PackedModel):
    """A language model that gives log-probs and entropy, and trains on them.

    Make one with `from_pretrained`. It needs no launcher, and runs on a CPU or a GPU.
    """

    outputs = 2
    has_value_head = False

    def log_probs(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        response_mask: Tensor | None = None,
        *,
        temperature: float | Tensor = 1.0,
    ) -> LogProbs:
        """Score each response token, given the tokens before it.

        Args:
            input_ids: [B, S] or jagged.
            attention_mask: [B, S] of 0 and 1, with padding anywhere. None for jagged ids.
            response_mask: 0/1 in the same form: the tokens to score. None scores them all.
            temperature: A number, or a tensor of shape [B], [B, 1] or that of the batch.

        Returns:
            fp32 log-probs and entropy in the form of the batch. They are 0 outside
            `response_mask` and on a sample's first token, and differentiable without a pipeline.

        Raises:
            InputError: A shape, a token id or the temperature is wrong.
        """
        call = _Call(self, input_ids, attention_mask, response_mask, temperature)
        return LogProbs(*call.restore(call.forward()))

    forward = log_probs

    def backward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        response_mask: Tensor | None,
        loss_fn: LossFunction,
        fields: Mapping[str, Tensor] | None = None,
        *,
        temperature: float | Tensor = 1.0,
        router_loss: float = 0.0,
    ) -> Loss:
        """Add the gradient of a loss over the response tokens. This is the fast way to train.

        No more rows are alive than the budget, and the head needs three matrix products. The
        gradient is that of one call of `loss_fn` on all response tokens, in the batch's order. A
        function that ties tokens together costs one more forward pass.

        Args:
            input_ids: As for `log_probs`.
            attention_mask: Likewise.
            response_mask: Likewise.
            loss_fn: `loss_fn(log_probs, entropy, **fields)` gives each token's loss from [n]
                tensors, or is an `Objective`. It is called several times, also on trial values.
            fields: Its other inputs, each in the form of the batch, [B] or [B, 1], or a number.
            temperature: As for `log_probs`.
            router_loss: The weight of a mixture of experts' load-balancing loss, which costs one
                more forward pass.

        Returns:
            The summed loss, the log-probs and the entropy, all detached.

        Raises:
            InputError: As for `log_probs`, or the loss has the wrong shape, or it or a field
                wants a gradient for anything but the model.
        """
        call = _Call(
            self, input_ids, attention_mask, response_mask, temperature, fields, training=True
        )
        loss, outputs = call.backward(as_objective(loss_fn), router_loss)
        return Loss(loss, *call.restore(outputs))

    def router_counts(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """[layers, experts]: how often each expert is chosen by the batch's real tokens.

        Raises:
            UnsupportedError: The model is dense.
        """
        return self._count_choices(_Call(self, input_ids, attention_mask, None).work)

    def _score(
        self, hidden: Tensor, weight: Tensor, own: OwnTargets, objective: Objective | None
    ) -> Scores:
        groups = self.model.pg_collection
        head = Head(
            vocab_size=self.config.get_text_config().vocab_size,
            group=groups.tp,
            chunks=self.options.head_chunks,
        )
        return score_tokens(hidden, weight, own, head, objective)


class Critic(PackedModel):
    """The same trunk under a value head, which starts at zero unless the checkpoint has one."""

    outputs = 1
    has_value_head = True

    def values(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        response_mask: Tensor | None = None,
    ) -> Tensor:
        """The value of the state before each response token, and 0 elsewhere.

        The arguments, the form of the result and the errors are those of `Actor.log_probs`.
        """
        call = _Call(self, input_ids, attention_mask, response_mask)
        (values,) = call.restore(call.forward())
        return values

    forward = values

    def backward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        response_mask: Tensor | None,
        loss_fn: LossFunction,
        fields: Mapping[str, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Add the gradient of `loss_fn(values, **fields)`, as `Actor.backward` does.

        Returns:
            The summed loss and the values, both detached.
        """
        call = _Call(self, input_ids, attention_mask, response_mask, fields=fields, training=True)
        loss, outputs = call.backward(as_objective(loss_fn))
        (values,) = call.restore(outputs)
        return loss, values

    def _score(
        self, hidden: Tensor, weight: Tensor, own: OwnTargets, objective: Objective | None
    ) -> Scores:
        return score_values(hidden, weight, own, objective)


class _Call:
    """One call of a public method: the caller's tensors, checked and planned."""

    def __init__(
        self,
        model: PackedModel,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        response_mask: Tensor | None,
        temperature: float | Tensor = 1.0,
        fields: Mapping[str, Tensor] | None = None,
        training: bool = False,
    ) -> None:
        self.model = model
        self.ragged = Ragged.of(input_ids, attention_mask)
        self.callers_device = input_ids.device
        ids = self.ragged.ids(input_ids).astype(np.int64, copy=False)
        check_ids(ids, model.config.get_text_config().vocab_size)
        request = Request.of(self.ragged, response_mask, temperature, fields)

        batch = Batch(ids, self.ragged.lengths, model.packing)
        made = batch.schedule(request.wanted, mpu.get_data_parallel_world_size(), training)
        model.last_plan = made.summary
        rank = mpu.get_data_parallel_rank()
        self.work = Work(batch, request, made.samples[rank], made.steps[rank])
        # Tensor-parallel ranks all have the same results. These are the ranks that do not.
        self.groups = (
            mpu.get_data_parallel_group(with_context_parallel=True),
            mpu.get_pipeline_model_parallel_group(),
        )

    def restore(self, outputs: Tensor) -> list[Tensor]:
        """[outputs, N] in the caller's form."""
        return [self.ragged.restore(output) for output in outputs.to(self.callers_device)]

    def forward(self) -> Tensor:
        """[outputs, N] for all tokens."""
        return self._whole(self.model.run(self.work))

    def backward(self, objective: Objective, router_loss: float = 0.0) -> tuple[Tensor, Tensor]:
        """The loss and the outputs, by whichever way gives this objective's true gradient."""
        if objective.whole_samples:
            return self._one_pass(objective, router_loss)

        device = current_device()
        whole = WholeLoss(objective, self.work.request, self.work.batch.starts, device)
        with torch.autocast(device.type, enabled=False):
            if not whole.seems_per_token(self.model.outputs):
                return self._two_passes(whole, router_loss)
            # The real values may take a branch that the trial did not. Failing within `summing`
            # keeps that gradient from being used.
            with self.model.gradient_sums.summing():
                loss, outputs = self._one_pass(objective, router_loss)
                whole.confirm_per_token(outputs, loss)
        return loss, outputs

    def _one_pass(self, objective: Objective, router_loss: float) -> tuple[Tensor, Tensor]:
        scores = self.model.run(self.work, objective, router_loss)
        assert scores.loss is not None
        for group in self.groups:
            if group.size() > 1:
                dist.all_reduce(scores.loss, group=group)
        return scores.loss, self._whole(scores)

    def _two_passes(self, whole: WholeLoss, router_loss: float) -> tuple[Tensor, Tensor]:
        """All outputs first, then one call of the loss, then a pass that follows its slopes."""
        with torch.no_grad():
            outputs = self.forward()
        loss, _, slopes = whole.slopes(outputs)
        self.model.run(replace(self.work, request=slopes), KnownSlopes(), router_loss)
        return loss, outputs

    def _whole(self, scores: Scores) -> Tensor:
        return spread(scores.tokens, scores.values, len(self.work.request.wanted), *self.groups)
