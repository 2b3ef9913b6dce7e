"""One pass over a rank's micro-batches, through Megatron's pipeline schedules."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from torch import Tensor

from rlpack.actor.attention import keeps_amax_history
from rlpack.actor.forward import run_packed, run_scored
from rlpack.actor.parallel import current_device
from rlpack.ops.layers import recompute_cheap_outputs
from rlpack.ops.objective import MetricSums, Objective
from rlpack.ops.scoring import Scores
from rlpack.packing.batch import MicroBatch, Work

MicroBatchScorer = Callable[[MicroBatch, Objective | None, Tensor, Tensor], Scores]
"""From a micro-batch, an objective, hidden states [rows, H] and the head's weight."""


def run_pass(
    chunks: Sequence[Any],
    work: Work,
    score: MicroBatchScorer,
    outputs: int,
    objective: Objective | None,
) -> Scores:
    """Run forward, and with an objective backward too, one micro-batch alive at a time.

    Args:
        chunks: This rank's `GPTModel`s.
        work: The same on all ranks of one data-parallel copy.
        score: The head.
        outputs: How many numbers it gives for a token.
        objective: The loss, if any.

    Returns:
        This rank's own results, with tokens numbered as in the batch. Only the last stage has
        any. They are differentiable if there is no objective, no pipeline, and autograd is on.
    """
    device = current_device()
    groups = chunks[0].pg_collection
    results = _Results(outputs, device)
    no_tokens = torch.zeros((), dtype=torch.int, device=device)

    def forward_step(micro_batches: Iterator[MicroBatch], gpt: Any) -> tuple[Tensor, Any]:
        micro_batch = next(micro_batches)
        with _saving_less(gpt):
            if not gpt.post_process:
                return run_packed(gpt, micro_batch.packed), None
            scores = run_scored(gpt, micro_batch.packed, partial(score, micro_batch, objective))
        results.add(micro_batch, scores)
        loss = no_tokens.float() if scores.loss is None else scores.loss
        # Megatron would divide by the count of tokens, were the gradient not a plain sum.
        return loss, lambda loss: (loss, no_tokens, {})

    has_pipeline = groups.pp.size() > 1
    needs_graph = objective is not None or (torch.is_grad_enabled() and _can_keep_graph(chunks[0]))
    iterators = [
        work.batch.micro_batches(work.micro_batches, work.request, device, groups.cp.rank())
        for _ in chunks
    ]
    with (
        torch.set_grad_enabled(needs_graph),
        torch.autocast(device.type, enabled=False),
        contextlib.nullcontext() if needs_graph else _evaluating(chunks),
    ):
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iterators,
            model=list(chunks),
            num_microbatches=len(work.micro_batches),
            seq_length=1,  # unused: the stages tell each other their shapes
            micro_batch_size=1,
            forward_only=objective is None,
            p2p_communicator=P2PCommunicator(groups.pp, chunks[0].config) if has_pipeline else None,
            pg_collection=groups,
        )
        return results.joined()


class _Results:
    def __init__(self, outputs: int, device: torch.device) -> None:
        self.tokens = [np.zeros(0, np.int64)]
        self.values = [torch.zeros(outputs, 0, device=device)]
        self.loss = torch.zeros((), device=device)
        self.metrics = MetricSums()

    def add(self, micro_batch: MicroBatch, scores: Scores) -> None:
        self.tokens.append(micro_batch.tokens[scores.tokens])
        self.values.append(scores.values)
        self.metrics.join(scores.metrics)
        if scores.loss is not None:
            self.loss += scores.loss.detach()

    def joined(self) -> Scores:
        values = torch.cat(self.values, dim=1)
        return Scores(np.concatenate(self.tokens), values, self.loss, self.metrics)


def _can_keep_graph(gpt: Any) -> bool:
    """Whether the caller may run the backward pass later, or never."""
    # Such layers queue their scales for a backward pass, which must then come, and in order.
    queues_scales = keeps_amax_history(gpt.config) and gpt.config.recompute_granularity is not None
    return gpt.pg_collection.pp.size() == 1 and not queues_scales


def _saving_less(gpt: Any) -> contextlib.AbstractContextManager[Any]:
    """Transformer Engine's layers decide for themselves what to keep for the backward pass."""
    if gpt.config.transformer_impl == "local":
        return recompute_cheap_outputs()
    return contextlib.nullcontext()


@contextlib.contextmanager
def _evaluating(chunks: Sequence[Any]) -> Iterator[None]:
    """In training mode, a recomputed FP8 layer queues scales that only a backward pass removes."""
    training = [gpt for gpt in chunks if gpt.training]
    for gpt in training:
        gpt.eval()
    try:
        yield
    finally:
        for gpt in training:
            gpt.train()
