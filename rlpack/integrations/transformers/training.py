"""An update of a transformers model in pieces, so that any batch fits any budget."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import get_device_states, set_device_states

from rlpack.actor.gradients import Gradients
from rlpack.errors import UnsupportedError
from rlpack.integrations.transformers.packed_attention import PackedAttention
from rlpack.integrations.transformers.scoring import Scorer
from rlpack.ops.chunks import ChunkTable
from rlpack.ops.handover import Handover, with_handovers
from rlpack.ops.objective import KnownSlopes, Loss, LossFunction, Objective, as_objective
from rlpack.ops.scoring import OwnTargets, Scores, ScoreSums, spread
from rlpack.ops.whole_loss import WholeLoss
from rlpack.packing.batch import Batch, MicroBatch, Work
from rlpack.packing.pieces import Action, Piece, Step
from rlpack.packing.ragged import Ragged
from rlpack.packing.request import Request
from rlpack.packing.schedule import Packing, forward_only, in_lockstep, with_dummies
from rlpack.packing.spec import Spec

OUTPUTS = 2  # log-probs and entropy


def backward(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    response_mask: Tensor | None,
    loss_fn: LossFunction,
    fields: Mapping[str, Tensor] | None = None,
    *,
    max_tokens: int | None = None,
    temperature: float | Tensor = 1.0,
    share_prefix: bool = True,
    spec: Spec = Spec(recipe="none"),
    chunks: ChunkTable | None = None,
) -> Loss:
    """Add the gradient of a loss over the response tokens, as `Actor.backward` does.

    A prefix is computed once, however many micro-batches its samples fill. Under DDP or FSDP every
    rank calls this with a batch of its own, and the wrapper averages the gradients as usual.

    Args:
        model: A transformers causal LM, or a PEFT, DDP or FSDP wrapper around one.
        input_ids: [B, S], or jagged, on the model's device.
        attention_mask: [B, S], 1 on real tokens. None if there is no padding.
        response_mask: Like `input_ids`, 1 on the tokens to train on. None takes all but the first.
        loss_fn: `loss_fn(log_probs, entropy, **fields)` gives each token's loss from [n] tensors,
            or is an `Objective`. It is called several times, also on trial values.
        fields: Its other inputs, each in the form of the batch, [B] or [B, 1], or a number.
        max_tokens: The most rows alive at a time. None: 8,192, or the longest sample.
        temperature: Divides the logits. A number, or a tensor in a form that a field may have.
        share_prefix: Whether to compute common prefixes once. Active dropout turns it off.
        spec: What each micro-batch is aligned to.
        chunks: How many tokens the head scores at a time.

    Returns:
        This rank's summed loss, log-probs and entropy, all detached.

    Raises:
        UnsupportedError: rlpack would get this model wrong. See `check`.
        InputError: An argument has the wrong shape or value.
    """
    device = input_ids.device
    scorer = Scorer(model, spec, chunks, device)
    if scorer.accepted.reuses_layers:
        raise UnsupportedError(
            f"rlpack cannot cut a batch into pieces for {type(scorer.lm).__name__}, "
            "which runs one attention layer several times: use log_probs"
        )
    ragged = Ragged.of(input_ids, attention_mask)
    ids = ragged.ids(input_ids).astype(np.int64, copy=False)
    request = Request.of(ragged, response_mask, temperature, fields)
    scorer.check_ids(ids, request.wanted)

    passes = _Passes(model, scorer, device)
    packing = Packing(
        spec=spec,
        share_prefix=share_prefix and scorer.can_share,
        max_tokens=max_tokens,
        cost=scorer.accepted.cost.on_device(device.type != "cpu"),
        lockstep=passes.is_sharded,
    )
    batch = Batch(ids, ragged.lengths, packing)
    made = batch.schedule(request.wanted, dp=1, training=True)
    splits_responses = batch.splits_responses(made, request.wanted)
    work = Work(batch, request, made.samples[0], made.steps[0], splits_responses)

    loss, outputs = passes.update(work, as_objective(loss_fn))
    log_probs, entropy = (ragged.restore(output) for output in outputs)
    return Loss(loss, log_probs, entropy)


class _Passes:
    """Runs steps on a model in whatever wrapper it has."""

    def __init__(self, model: nn.Module, scorer: Scorer, device: torch.device) -> None:
        self._scorer = scorer
        self._device = device
        modules = list(model.modules())
        sharding = (FSDPModule, FullyShardedDataParallel)
        self.is_sharded = any(isinstance(module, sharding) for module in modules)
        """FSDP meets the other ranks in every forward and backward pass."""
        replicas = [module for module in modules if isinstance(module, DistributedDataParallel)]
        self._ddp = replicas[0] if replicas else None
        # Beneath DDP a rank may take as many steps as it likes.
        self._model = model if self._ddp is None else self._ddp.module

    def update(self, work: Work, objective: Objective) -> tuple[Tensor, Tensor]:
        """The loss and [2, N] outputs, by whichever way gives this objective's true gradient."""
        whole = WholeLoss(objective, work.request, work.batch.starts, self._device)
        if objective.whole_samples:
            needs_two = work.splits_responses
        else:
            needs_two = not whole.seems_per_token(OUTPUTS)
        if self.is_sharded:
            everyone: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(everyone, (needs_two, [step.action for step in work.steps]))
            needs_two = any(rank_needs_two for rank_needs_two, _ in everyone)
            turns = in_lockstep([actions for _, actions in everyone])
            work = replace(work, steps=with_dummies(work.steps, turns))

        # FSDP sums gradients itself, in the dtype of its policy.
        sums = Gradients([] if self.is_sharded else self._model.parameters())
        with sums.summing():
            if needs_two:
                steps = forward_only(work.steps, same_count=self.is_sharded)
                _, outputs = self._run(replace(work, steps=steps), None)
                loss, _, slopes = whole.slopes(outputs)
                self._run(replace(work, request=slopes), KnownSlopes())
            else:
                loss, outputs = self._run(work, objective)
                if not objective.whole_samples:
                    whole.confirm_per_token(outputs, loss)
        self._average(work)
        return loss, outputs

    def _run(self, work: Work, objective: Objective | None) -> tuple[Tensor, Tensor]:
        sums = ScoreSums(OUTPUTS, self._device)
        with torch.set_grad_enabled(objective is not None):
            for micro_batch, handover in with_handovers(work.micro_batches(self._device)):
                self._step(micro_batch, handover, objective, sums)
        scores = sums.joined()
        assert scores.loss is not None
        return scores.loss, spread(scores.tokens, scores.values, len(work.request.wanted))

    def _step(
        self,
        micro_batch: MicroBatch,
        handover: Handover,
        objective: Objective | None,
        sums: ScoreSums,
    ) -> None:
        action = micro_batch.step.action
        state = handover.own
        if action is Action.HOLD:
            self._hold(micro_batch, handover)
            return
        if action is Action.RELEASE and state is not None:
            loss, state.extra = state.extra, None
            loss.backward()
            return

        random_state = state.extra if action is Action.RERUN and state is not None else None
        with _replaying(random_state, self._device):
            scores = self._score(self._model, micro_batch, handover, objective)
        sums.add(scores)
        if action is Action.KEEP and state is not None:
            state.extra = scores.loss
        elif scores.loss is not None:
            scores.loss.backward()

    def _hold(self, micro_batch: MicroBatch, handover: Handover) -> None:
        if handover.own is not None:  # dropout must do the same when the piece runs again
            device_states = get_device_states(micro_batch.packed.input_ids)
            handover.own.extra = (torch.get_rng_state(), *device_states)
        own = OwnTargets.of(micro_batch.targets, micro_batch.packed)
        no_targets = own._replace(chosen=own.chosen[:0], rows=own.rows[:0])
        attention = PackedAttention(micro_batch.packed, handover, micro_batch.ancestors)
        with torch.no_grad():
            self._scorer.score(self._model, attention, no_targets)
        # Weights that autocast has cached without a gradient would serve the next step too.
        torch.clear_autocast_cache()

    def _score(
        self,
        model: nn.Module,
        micro_batch: MicroBatch,
        handover: Handover,
        objective: Objective | None,
    ) -> Scores:
        attention = PackedAttention(micro_batch.packed, handover, micro_batch.ancestors)
        own = OwnTargets.of(micro_batch.targets, micro_batch.packed)
        scores = self._scorer.score(model, attention, own, objective)
        # A cached cast would tie this step's graph to the next one's.
        torch.clear_autocast_cache()
        return scores

    @torch.enable_grad()
    def _average(self, work: Work) -> None:
        """One dummy step through DDP has it average all that the real ones added up."""
        if self._ddp is None or not self._ddp.require_backward_grad_sync:
            return
        no_slopes = torch.zeros(len(work.request.wanted), OUTPUTS)
        request = replace(work.request, fields={"slopes": no_slopes})
        dummy = replace(work, request=request, steps=[Step(Action.RUN, Piece.empty())])
        (micro_batch,) = dummy.micro_batches(self._device)
        loss = self._score(self._ddp, micro_batch, Handover(), KnownSlopes()).loss
        assert loss is not None
        loss.backward()


@contextlib.contextmanager
def _replaying(random_state: Any, device: torch.device) -> Iterator[None]:
    """Draw the random numbers that were drawn from this state, if there is one."""
    if random_state is None:
        yield
        return
    host_state, devices, device_states = random_state
    with torch.random.fork_rng(devices, device_type=device.type):
        torch.set_rng_state(host_state)
        set_device_states(devices, device_states, device_type=device.type)
        yield
