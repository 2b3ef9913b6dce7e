"""Run micro-batches of varying shape through Megatron's pipeline schedules."""

from collections.abc import Callable, Iterator
from typing import Any

from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

from rlpack.actor.forward import unwrap


def run_schedule(
    chunks: list[Any],
    step: Callable[..., Any],
    iterators: list[Iterator[Any]],
    count: int,
    forward_only: bool,
) -> None:
    gpt = unwrap(chunks[0])
    groups = gpt.pg_collection
    get_forward_backward_func()(
        forward_step_func=step,
        data_iterator=iterators,
        model=chunks,
        num_microbatches=count,
        seq_length=1,  # unused: the stages tell each other their shapes
        micro_batch_size=1,
        forward_only=forward_only,
        p2p_communicator=P2PCommunicator(groups.pp, gpt.config) if groups.pp.size() > 1 else None,
        pg_collection=groups,
    )
