"""One pass over a rank's steps, through Megatron's pipeline schedules.

To a schedule each step is a micro-batch: a forward call, and then the backward pass of what that
returned. A step that is only one of the two returns something with nothing to differentiate, or
calls no model.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from torch import Tensor

from rlpack.actor.attention import Extras, keeps_amax_history
from rlpack.actor.forward import run_packed, run_scored
from rlpack.actor.last_layer import rows_to_compute
from rlpack.actor.options import ModelOptions
from rlpack.actor.parallel import current_device
from rlpack.ops.handover import Handover, State, with_handovers
from rlpack.ops.layers import recompute_cheap_outputs
from rlpack.ops.objective import Objective
from rlpack.ops.scoring import OwnTargets, Scores, ScoreSums
from rlpack.packing.batch import MicroBatch, Work
from rlpack.packing.pieces import Action

HeadFunction = Callable[[Tensor, Tensor, OwnTargets, Objective | None], Scores]
"""From hidden states [rows, H], the head's weight, the targets and the loss."""


class Pass:
    """Forward, and with an objective backward too, with no more rows alive than the budget.

    Args:
        chunks: This rank's `GPTModel`s.
        options: Those that they were built with.
        head: What scores the hidden states.
        outputs: How many numbers it gives for a token.
        objective: The loss, if any.
    """

    def __init__(
        self,
        chunks: Sequence[Any],
        options: ModelOptions,
        head: HeadFunction,
        outputs: int,
        objective: Objective | None,
    ) -> None:
        self._chunks = chunks
        self._options = options
        self._head = head
        self._objective = objective
        self._groups = chunks[0].pg_collection
        self._device = current_device()
        self._sums = ScoreSums(outputs, self._device)
        self._no_tokens = torch.zeros((), dtype=torch.int, device=self._device)
        self._trims = False
        self._previous: Tensor | None = None
        self._kept: list[State] = []
        """The pieces that wait for the caller's own backward pass."""

    def run(self, work: Work) -> Scores:
        """This rank's own results, of which only the last stage has any.

        They are differentiable if there is no objective, no pipeline, and autograd is on.
        """
        packing = work.batch.packing
        # Context-parallel ranks would trim differently, and then meet in different collectives.
        may_vary = packing.spec.cp == 1 and not packing.spec.buckets
        self._trims = packing.trim and packing.layout == "thd" and may_vary
        is_training = self._objective is not None
        for_autograd = not is_training and torch.is_grad_enabled() and self._can_keep_graph()
        has_pipeline = self._groups.pp.size() > 1
        config = self._chunks[0].config
        iterators = [
            with_handovers(work.micro_batches(self._device, self._groups.cp.rank()))
            for _ in self._chunks
        ]
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.autocast(self._device.type, enabled=False))
            if is_training or for_autograd:
                stack.enter_context(torch.enable_grad())
            else:
                stack.enter_context(_without_graph(self._chunks))
            if for_autograd and any(step.action.waits for step in work.steps):
                embedding = self._chunks[0].embedding
                stack.enter_context(embedding.register_forward_hook(self._after_previous))
            get_forward_backward_func()(
                forward_step_func=self._step,
                data_iterator=iterators,
                model=list(self._chunks),
                num_microbatches=len(work.steps),
                seq_length=1,  # unused: the stages tell each other their shapes
                micro_batch_size=1,
                forward_only=not is_training,
                p2p_communicator=P2PCommunicator(self._groups.pp, config) if has_pipeline else None,
                pg_collection=self._groups,
            )
            scores = self._sums.joined()
        if scores.values.requires_grad:
            scores.values.register_hook(partial(_drop_gradients, self._kept))
        return scores

    def _step(self, steps: Iterator[tuple[MicroBatch, Handover]], gpt: Any) -> tuple[Tensor, Any]:
        micro_batch, handover = next(steps)
        action = micro_batch.step.action
        if action is Action.HOLD:
            output = self._hold(gpt, micro_batch, handover)
        elif action is Action.RELEASE:
            assert handover.own is not None
            output, handover.own.extra = handover.own.extra, None
        else:
            output = self._forward(gpt, micro_batch, handover)
        if action is Action.KEEP and self._objective is not None:
            assert handover.own is not None
            handover.own.extra = output
            output = output.detach()
        elif action is Action.KEEP and handover.own is not None and torch.is_grad_enabled():
            self._kept.append(handover.own)
        # Megatron would divide by the count of tokens, were the gradient not a plain sum.
        return output, lambda loss: (loss, self._no_tokens, {})

    def _forward(self, gpt: Any, micro_batch: MicroBatch, handover: Handover) -> Tensor:
        """The stage's hidden states, or on the last stage the loss."""
        packed = micro_batch.packed
        extras = Extras(handover, micro_batch.ancestors)
        if not gpt.post_process:
            with _saving_less(gpt):
                return run_packed(gpt, packed, extras)

        own = OwnTargets.of(micro_batch.targets, packed, self._groups.cp)
        last_rows = self._last_rows(own.rows, micro_batch)
        if last_rows is not None:
            own = own._replace(rows=last_rows.searchsorted(own.rows))
        with _saving_less(gpt):
            scores = run_scored(
                gpt,
                packed,
                lambda hidden, weight: self._head(hidden, weight, own, self._objective),
                extras._replace(last_rows=last_rows),
            )
        self._sums.add(scores)
        self._previous = scores.values
        return self._no_tokens.float() if scores.loss is None else scores.loss

    def _hold(self, gpt: Any, micro_batch: MicroBatch, handover: Handover) -> Tensor:
        """Run for the keys and values alone."""
        extras = Extras(handover, micro_batch.ancestors)
        nothing = np.zeros(0, np.int64)
        with _without_graph([gpt]):
            if gpt.post_process:
                extras = extras._replace(last_rows=self._last_rows(nothing, micro_batch))
                no_scores = Scores(nothing, torch.zeros(0, device=self._device))
                run_scored(gpt, micro_batch.packed, lambda *_: no_scores, extras)
                output = self._no_tokens.float()
            else:
                output = run_packed(gpt, micro_batch.packed, extras)
        if gpt.pre_process:
            return output
        # The stage before this one waits for a gradient, so it gets one of zeros.
        return output + gpt.decoder.input_tensor[:0].sum()

    def _last_rows(self, needed: np.ndarray, micro_batch: MicroBatch) -> np.ndarray | None:
        if not self._trims:
            return None
        parallel = self._options.parallel
        shards = parallel.tp if parallel.sequence_parallel else 1
        return rows_to_compute(needed, micro_batch.packed.shape[1], shards, self._options.fp8)

    def _after_previous(self, embedding: Any, inputs: Any, output: Tensor) -> Tensor:
        """Autograd cannot see a handover, so this makes it finish later pieces first."""
        if self._previous is None:
            return output
        return output + self._previous[:, :0].sum().to(output.dtype)

    def _can_keep_graph(self) -> bool:
        """Whether the caller may run the backward pass later, or never."""
        config = self._chunks[0].config
        # Such layers queue their scales for a backward pass, which must then come, and in order.
        queues_scales = keeps_amax_history(config) and self._options.recompute
        return self._groups.pp.size() == 1 and not queues_scales


def _drop_gradients(states: list[State], _: Tensor) -> None:
    """An earlier backward pass that asked for only some parameters has left these behind."""
    for state in states:
        state.gradients.clear()


def _saving_less(gpt: Any) -> contextlib.AbstractContextManager[Any]:
    """Transformer Engine's layers decide for themselves what to keep for the backward pass."""
    if gpt.config.transformer_impl == "local":
        return recompute_cheap_outputs()
    return contextlib.nullcontext()


@contextlib.contextmanager
def _without_graph(chunks: Sequence[Any]) -> Iterator[None]:
    """In training mode, a recomputed FP8 layer queues scales that only a backward pass removes."""
    training = [gpt for gpt in chunks if gpt.training]
    for gpt in training:
        gpt.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for gpt in training:
            gpt.train()
