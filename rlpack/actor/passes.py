"""One pass over a rank's steps, through Megatron's pipeline schedules.

To a schedule each step is a micro-batch: a forward call, and then the backward pass of what that
returned. A step that is only one of the two returns something with nothing to differentiate, or
calls no model.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from torch import Tensor

from rlpack.actor.attention import Extras, keeps_amax_history
from rlpack.actor.forward import run_packed, run_scored, unwrap
from rlpack.actor.parallel import current_device
from rlpack.ops.handover import Handover, State, with_handovers
from rlpack.ops.layers import recompute_cheap_outputs
from rlpack.ops.objective import Objective
from rlpack.ops.scoring import OwnTargets, Scores
from rlpack.ops.stepping import AnyLoss, Stepper
from rlpack.packing.arrays import Ints
from rlpack.packing.batch import MicroBatch, Work
from rlpack.packing.packed import Packed
from rlpack.packing.pieces import Action

HeadFunction = Callable[[Tensor, Tensor, OwnTargets, Objective | None], Scores]
"""From hidden states [rows, H], the head's weight, the targets and the loss."""
LastRows = Callable[[Ints, int], Ints | None]
"""From the rows that predict a token and the count of all rows, to those for the last layer."""


class Pass:
    """Forward, and with a loss backward too, with no more rows alive than the budget.

    Args:
        models: This rank's `GPTModel`s, wrapped or not.
        work: Its steps.
        head: What scores the hidden states.
        outputs: How many numbers that gives for a token.
        loss: None for a pass that only goes forward.
        last_rows: For a model whose last layer can leave rows out.
    """

    def __init__(
        self,
        models: Sequence[Any],
        work: Work,
        head: HeadFunction,
        outputs: int,
        loss: AnyLoss | None,
        last_rows: LastRows | None = None,
    ) -> None:
        self._models = models
        self._chunks = [unwrap(model) for model in models]
        self._work = work
        self._head = head
        self._is_training = loss is not None
        self._last_rows = last_rows
        self._groups = self._chunks[0].pg_collection
        self._device = current_device()
        self._stepper = Stepper(work, loss, outputs, self._device)
        self._no_tokens = torch.zeros((), dtype=torch.int, device=self._device)
        self._previous: Tensor | None = None
        self._kept: list[State] = []
        """The pieces that wait for the caller's own backward pass."""

    def run(self) -> Scores:
        """This rank's own results, of which only the last stage has any.

        They are differentiable if there is no loss, no pipeline, and autograd is on.
        """
        work = self._work
        for_autograd = not self._is_training and torch.is_grad_enabled() and self._can_keep_graph()
        has_pipeline = self._groups.pp.size() > 1
        config = self._chunks[0].config
        iterators = [
            with_handovers(work.micro_batches(self._device, self._groups.cp.rank()))
            for _ in self._chunks
        ]
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.autocast(self._device.type, enabled=False))
            if self._is_training or for_autograd:
                stack.enter_context(torch.enable_grad())
            else:
                stack.enter_context(_without_graph(self._chunks))
            if for_autograd and any(step.action.waits for step in work.steps):
                embedding = self._chunks[0].embedding
                stack.enter_context(embedding.register_forward_hook(self._after_previous))
            get_forward_backward_func()(
                forward_step_func=self._step,
                data_iterator=iterators,
                model=list(self._models),
                num_microbatches=len(work.steps),
                seq_length=1,  # unused: the stages tell each other their shapes
                micro_batch_size=1,
                forward_only=not self._is_training,
                p2p_communicator=P2PCommunicator(self._groups.pp, config) if has_pipeline else None,
                pg_collection=self._groups,
            )
            scores = self._stepper.sums.joined()
        if scores.values.requires_grad:
            scores.values.register_hook(partial(_drop_gradients, self._kept))
        return scores

    def _step(self, steps: Iterator[tuple[MicroBatch, Handover]], model: Any) -> tuple[Tensor, Any]:
        micro_batch, handover = next(steps)
        gpt = unwrap(model)
        is_held = micro_batch.step.action is Action.HOLD
        with _without_graph([gpt]) if is_held else contextlib.nullcontext():
            output = self._output(model, micro_batch, handover)
        if is_held and not gpt.pre_process:
            # The stage before this one waits for a gradient, so it gets one of zeros.
            output = output + gpt.decoder.input_tensor[:0].sum()
        if not self._is_training and handover.own is not None and torch.is_grad_enabled():
            self._kept.append(handover.own)
        # Megatron would divide by the count of tokens, were the gradient not a plain sum.
        return output, lambda loss: (loss, self._no_tokens, {})

    def _output(self, model: Any, micro_batch: MicroBatch, handover: Handover) -> Tensor:
        """The stage's hidden states, or on the last stage what to differentiate."""
        packed = micro_batch.packed
        extras = Extras(handover, micro_batch.ancestors)
        if not unwrap(model).post_process:
            with _saving_less(model):
                return run_packed(model, packed, extras)
        own = OwnTargets.of(micro_batch.targets, packed, self._groups.cp)
        forward = partial(self._score, model, packed, extras)
        loss = self._stepper.take(micro_batch.step, handover.own, own, forward)
        return self._no_tokens.float() if loss is None else loss

    def _score(
        self,
        model: Any,
        packed: Packed,
        extras: Extras,
        own: OwnTargets,
        objective: Objective | None,
    ) -> Scores:
        last_rows = None if self._last_rows is None else self._last_rows(own.rows, packed.shape[1])
        if last_rows is not None:
            own = own._replace(rows=last_rows.searchsorted(own.rows))
        with _saving_less(model):
            scores = run_scored(
                model,
                packed,
                lambda hidden, weight: self._head(hidden, weight, own, objective),
                extras._replace(last_rows=last_rows),
            )
        self._previous = scores.values
        return scores

    def _after_previous(self, embedding: Any, inputs: Any, output: Tensor) -> Tensor:
        """Autograd cannot see a handover, so this makes it finish later pieces first."""
        if self._previous is None:
            return output
        return output + self._previous[:, :0].sum().to(output.dtype)

    def _can_keep_graph(self) -> bool:
        """Whether the caller may run the backward pass later, or never."""
        config = self._chunks[0].config
        # Such layers queue their scales for a backward pass, which must then come, and in order.
        queues_scales = keeps_amax_history(config) and config.recompute_granularity is not None
        return self._groups.pp.size() == 1 and not queues_scales


def _drop_gradients(states: list[State], _: Tensor) -> None:
    """An earlier backward pass that asked for only some parameters has left these behind."""
    for state in states:
        state.gradients.clear()


def _saving_less(model: Any) -> contextlib.AbstractContextManager[Any]:
    """Transformer Engine's layers decide for themselves what to keep for the backward pass."""
    if unwrap(model).config.transformer_impl == "local":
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
