"""Decide once for a batch whose forward pass runs it, and whether prefixes are shared.

The planner and all pipeline stages must agree: a micro-batch that was planned for sharing would
not fit without it.
"""

import functools
import logging
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rlpack.actor.forward import unwrap
from rlpack.actor.traits import support_of
from rlpack.models.sharing import Part
from rlpack.packing.cost import Cost

# Options of a batch under which verl needs more than log-probs and entropy, or runs its own head.
BATCH_OPTIONS = (
    "use_fused_kernels",
    "calculate_sum_pi_squared",
    "distillation_use_topk",
    "distillation_only",
)


class Choice(NamedTuple):
    """How a batch runs."""

    not_ours: str | None
    """Why the model stays on verl's forward, if it does."""
    not_shared: str | None
    """Why no prefix is shared, if none is."""
    cost: Cost

    @property
    def sharing(self) -> Cost | None:
        """Set if prefixes will be shared. Only then may the planner count on it."""
        return None if self.not_shared else self.cost


current_choice: ContextVar[Choice | None] = ContextVar("choice", default=None)


@functools.cache
def say(message: str) -> None:
    """Log each message once."""
    logging.getLogger("rlpack").warning(f"rlpack: {message}")


def first_that_holds(reasons: Mapping[str, Any]) -> str | None:
    """The first key whose value is true."""
    return next((reason for reason, holds in reasons.items() if holds), None)


def choose(chunks: list[Any], not_shared: str | None = None) -> Choice:
    """The choice for this rank's unwrapped models. `not_shared` is the caller's own reason."""
    not_ours = None
    for gpt in chunks:
        support = support_of(gpt)
        head_obstacle = support.obstacle(Part.HEAD)
        sharing_obstacle = support.obstacle(Part.SHARING)
        if head_obstacle is not None:
            not_ours = str(head_obstacle)
        elif getattr(gpt.config, "moe_enable_routing_replay", False):
            not_ours = "router replay"
        if sharing_obstacle is not None:
            not_shared = not_shared or str(sharing_obstacle)
    if not_ours is not None:
        return Choice(not_ours, not_ours, Cost())
    config = chunks[0].config
    cost = Cost.from_config(config)
    if torch.cuda.is_available():
        cost = cost.on_device(is_gpu=True, cp=config.context_parallel_size)
    return Choice(None, not_shared, cost)


def forward_backward_batch(
    original: Callable[..., Any], engine: Any, data: Any, *args: Any, **kwargs: Any
) -> Any:
    """verl's method, with the choice made for the planner and every stage."""
    from megatron.core.parallel_state import get_pipeline_model_parallel_group
    from verl.utils.tensordict_utils import get_non_tensor_data

    reasons = {name: get_non_tensor_data(data, name, False) for name in BATCH_OPTIONS}
    reasons |= {
        "use_remove_padding=False": not engine.engine_config.use_remove_padding,
        "dynamic context parallelism": engine.engine_config.dynamic_context_parallel,
        "multi-token prediction": engine.model_config.mtp.enable,
        "vision input": hasattr(engine.model_config.hf_config, "vision_config"),
    }
    if reasons["use_fused_kernels"]:  # that forward never passes through ours
        say("verl's forward is in use, with rlpack's packing, because of use_fused_kernels")

    own = choose([unwrap(chunk) for chunk in engine.module], first_that_holds(reasons))
    pipeline = get_pipeline_model_parallel_group()
    stages = [own] * pipeline.size()
    if len(stages) > 1:  # the stages hold different modules
        dist.all_gather_object(stages, own, pipeline)
    strictest = max(stages, key=lambda choice: (bool(choice.not_ours), bool(choice.not_shared)))

    token = current_choice.set(strictest)
    try:
        return original(engine, data, *args, **kwargs)
    finally:
        current_choice.reset(token)
