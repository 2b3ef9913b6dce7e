"""Run a rank's steps on a transformers model, in whatever wrapper it has."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import get_device_states, set_device_states

from rlpack.errors import UnsupportedError
from rlpack.integrations.transformers.packed_attention import PackedAttention
from rlpack.integrations.transformers.scoring import Scorer
from rlpack.ops.handover import Handover, with_handovers
from rlpack.ops.objective import KnownSlopes, Objective
from rlpack.ops.scoring import OwnTargets, Scores, spread
from rlpack.ops.stepping import AnyLoss, Stepper
from rlpack.packing.batch import MicroBatch, Work
from rlpack.packing.pieces import Action, Piece, Step

AroundStep = Callable[[bool], contextlib.AbstractContextManager[Any]]
"""Makes a context for one step, given whether that is the last."""


class Passes:
    """Forward and backward passes in pieces.

    Args:
        model: The outermost wrapper.
        scorer: For the model in it.
        device: Where its input goes.
        ulysses: The ranks that split each micro-batch, if any do.

    Raises:
        UnsupportedError: The model's layers cannot hand their state to other pieces.
    """

    def __init__(
        self,
        model: nn.Module,
        scorer: Scorer,
        device: torch.device,
        ulysses: dist.ProcessGroup | None = None,
    ) -> None:
        if scorer.accepted.reuses_layers:
            raise UnsupportedError(
                f"rlpack cannot cut a batch into pieces for {type(scorer.lm).__name__}, "
                "which runs one attention layer several times: use log_probs"
            )
        self._scorer = scorer
        self._device = device
        self._ulysses = ulysses
        modules = list(model.modules())
        sharding = (FSDPModule, FullyShardedDataParallel)
        self.is_sharded = any(isinstance(module, sharding) for module in modules)
        """FSDP meets the other ranks in every forward and backward pass."""
        replicas = [module for module in modules if isinstance(module, DistributedDataParallel)]
        self._ddp = replicas[0] if replicas else None
        self.model = model if self._ddp is None else self._ddp.module
        """Beneath DDP, where a rank may take as many steps as it likes."""

    def run(
        self, work: Work, loss: AnyLoss | None, around: AroundStep = contextlib.nullcontext
    ) -> tuple[Tensor, Tensor]:
        """This rank's part of the loss, and [outputs, N] for all tokens. Both are detached."""
        stepper = Stepper(work, loss, self._scorer.outputs, self._device)
        micro_batches = with_handovers(work.micro_batches(self._device))
        with torch.set_grad_enabled(loss is not None):
            for number, (micro_batch, handover) in enumerate(micro_batches, start=1):
                with around(number == len(work.steps)):
                    self._step(self.model, stepper, micro_batch, handover)
        scores = stepper.sums.joined()
        assert scores.loss is not None
        groups = [] if self._ulysses is None else [self._ulysses]
        outputs = spread(scores.tokens, scores.values, len(work.request.wanted), *groups)
        return scores.loss, outputs

    @torch.enable_grad()
    def average(self, work: Work) -> None:
        """One dummy step through DDP has it average all that the real ones added up."""
        if self._ddp is None or not self._ddp.require_backward_grad_sync:
            return
        no_slopes = torch.zeros(len(work.request.wanted), self._scorer.outputs)
        request = replace(work.request, fields={"slopes": no_slopes})
        dummy = replace(work, request=request, steps=[Step(Action.RUN, Piece.empty())])
        (micro_batch,) = dummy.micro_batches(self._device)
        stepper = Stepper(dummy, KnownSlopes(), self._scorer.outputs, self._device)
        self._step(self._ddp, stepper, micro_batch, Handover())

    def _step(
        self, model: nn.Module, stepper: Stepper, micro_batch: MicroBatch, handover: Handover
    ) -> None:
        packed = micro_batch.packed
        attention = PackedAttention(packed, handover, micro_batch.ancestors, self._ulysses)
        own = OwnTargets.of(micro_batch.targets, packed)
        if self._ulysses is not None:
            own = own.within(attention.own_rows, self._ulysses)
        with _same_dropout_each_time(micro_batch, handover):
            forward = partial(self._score, model, attention)
            loss = stepper.take(micro_batch.step, handover.own, own, forward)
        if loss is not None:
            loss.backward()

    def _score(
        self,
        model: nn.Module,
        attention: PackedAttention,
        own: OwnTargets,
        objective: Objective | None,
    ) -> Scores:
        scores = self._scorer.score(model, attention, own, objective)
        # A cached cast of a weight would tie this step's graph, or its lack of one, to the next.
        torch.clear_autocast_cache()
        return scores


@contextlib.contextmanager
def _same_dropout_each_time(micro_batch: MicroBatch, handover: Handover) -> Iterator[None]:
    """A piece that runs again draws the random numbers that it drew when it was held."""
    action = micro_batch.step.action
    state = handover.own
    input_ids = micro_batch.packed.input_ids
    if state is not None and action is Action.HOLD:
        state.generators = (torch.get_rng_state(), *get_device_states(input_ids))
    if state is None or action is not Action.RERUN:
        yield
        return
    host_state, devices, device_states = state.generators
    device_type = input_ids.device.type
    with torch.random.fork_rng(devices, device_type=device_type):
        torch.set_rng_state(host_state)
        set_device_states(devices, device_states, device_type=device_type)
        yield
