"""rlpack's planner and forward pass, behind the signatures that verl's Megatron engine calls.

Each replacement takes verl's original as its first argument, and leaves to it what rlpack does not cover.
"""

import functools
import inspect
import logging
from collections.abc import Callable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from rlpack.actor.forward import actor_forward, run_packed, unwrap
from rlpack.actor.parallel import current_device
from rlpack.actor.traits import support_of
from rlpack.integrations.verl import packers
from rlpack.models.sharing import Part
from rlpack.packing.arrays import ranges, upload
from rlpack.packing.cost import Cost
from rlpack.packing.packed import preprocess_bshd, preprocess_thd
from rlpack.packing.planner import plan
from rlpack.packing.prefix import PrefixTree
from rlpack.packing.ragged import Ragged
from rlpack.packing.spec import Spec, round_up


class _Path(NamedTuple):
    """How a batch runs. The planner and all pipeline stages must agree on it."""

    obstacle: str | None
    """Why the model stays on verl's forward."""
    sharing: Cost | None
    """Set if prefixes will be shared. Only then may the planner count on it."""


_path: ContextVar[_Path | None] = ContextVar("path", default=None)


@functools.cache
def say(message: str) -> None:
    logging.getLogger("rlpack").warning(f"rlpack: {message}")


def _first(reasons: dict[str, Any]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)


def head_obstacle(gpt: Any) -> str | None:
    obstacle = support_of(gpt).obstacle(Part.HEAD)
    return None if obstacle is None else str(obstacle)


def sharing_obstacle(gpt: Any) -> str | None:
    obstacle = support_of(gpt).obstacle(Part.SHARING)
    return None if obstacle is None else str(obstacle)


def _model_obstacle(gpt: Any) -> str | None:
    if not hasattr(gpt, "position_embedding_type"):
        return f"a model of type {type(gpt).__name__}"
    return (
        "router replay"
        if getattr(gpt.config, "moe_enable_routing_replay", False)
        else head_obstacle(gpt)
    )


def _choose(chunks: list[Any], unshared: str | None = None) -> _Path:
    """`unshared` is the caller's reason, if any, not to share."""
    obstacle = next(filter(None, map(_model_obstacle, chunks)), None)
    unshared = obstacle or unshared or next(filter(None, map(sharing_obstacle, chunks)), None)
    return _Path(obstacle, None if unshared else Cost.from_config(chunks[0].config))


def forward_backward_batch(
    original: Callable[..., Any], engine: Any, data: Any, *args: Any, **kwargs: Any
) -> Any:
    """Decide once, for the planner and every stage, how this batch runs."""
    from megatron.core.parallel_state import get_pipeline_model_parallel_group
    from verl.utils.tensordict_utils import get_non_tensor_data

    settings, chunks = engine.engine_config, [unwrap(chunk) for chunk in engine.module]
    options = (
        "use_fused_kernels",
        "calculate_sum_pi_squared",
        "distillation_use_topk",
        "distillation_only",
    )
    reasons = {name: get_non_tensor_data(data, name, False) for name in options} | {
        "use_remove_padding=False": not settings.use_remove_padding,
        "dynamic context parallelism": settings.dynamic_context_parallel,
        "multi-token prediction": engine.model_config.mtp.enable,
        "vision input": hasattr(engine.model_config.hf_config, "vision_config"),
    }
    if reasons["use_fused_kernels"]:  # that forward never passes through ours
        say("verl's forward is in use, with rlpack's packing, because of use_fused_kernels")
    paths = [_choose(chunks, _first(reasons))] * (
        group := get_pipeline_model_parallel_group()
    ).size()
    if len(paths) > 1:  # the stages hold different modules
        dist.all_gather_object(paths, paths[0], group)
    token = _path.set(
        min(paths, key=lambda path: (path.obstacle is None, path.sharing is not None))
    )
    try:
        return original(engine, data, *args, **kwargs)
    finally:
        _path.reset(token)


def rearrange_micro_batches(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """As in verl the budget counts tokens, no micro-batch is empty, and the ranks agree on their number."""
    from verl.utils.tensordict_utils import index_select_tensor_dict

    call = _arguments(original, args, kwargs)
    if call.force_group_size > 1:
        return original(*args, **kwargs)
    ids, cost, budget = (
        call.batch["input_ids"],
        (path := _path.get()) and path.sharing,
        int(call.max_token_len),
    )
    ragged = Ragged.of(ids, None if ids.is_nested else call.batch["attention_mask"])
    lengths, longest = ragged.lengths, int(ragged.lengths.max())
    samples = PrefixTree.of(ragged.ids(ids), lengths, cost) if cost else lengths

    def batches(multiple_of: int) -> list[list[int]]:
        return plan(
            samples, Spec(recipe="none"), max(budget, longest), multiple_of=multiple_of
        ).ranks[0]

    agreed = torch.tensor(
        [max(len(chosen := batches(1)), call.min_num_micro_batch or 1), longest, -len(lengths)]
    )
    if dist.is_initialized() and call.same_micro_num_in_dp and call.dp_group is not None:
        dist.all_reduce(agreed := agreed.to(current_device()), dist.ReduceOp.MAX, call.dp_group)
    count, fewest = round_up(int(agreed[0]), call.num_batches_divided_by or 1), -int(agreed[2])
    if agreed[1] > budget:
        raise ValueError(f"a sample of {int(agreed[1])} tokens exceeds max_token_len={budget}")
    if count > fewest:
        raise ValueError(
            f"every rank needs {count} micro-batches, but one has only {fewest} samples"
        )
    chosen = chosen if len(chosen) == count else batches(count)
    return [index_select_tensor_dict(call.batch, members) for members in chosen], chosen


def _arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> SimpleNamespace:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return SimpleNamespace(**bound.arguments)


def _call_obstacle(call: SimpleNamespace) -> str | None:
    processor = call.logits_processor
    options = getattr(processor, "keywords", {})
    is_verls = (
        getattr(getattr(processor, "func", None), "__name__", "") == "_lm_head_logits_processor"
    )
    reasons = {
        "vision input": call.vision_model or call.multi_modal_inputs,
        "multi-token prediction": call.mtp_enable_train,
        "distillation": options.get("distillation_use_topk") or options.get("distillation_only"),
        "calculate_sum_pi_squared": options.get("calculate_sum_pi_squared"),
        "a custom logits processor": not (is_verls or (call.value_model and processor is None)),
        "dynamic context parallelism": call.local_cp_size is not None
        or call.router_padding_mask is not None,
        "contiguous context parallelism": call.cp_layout != "zigzag",
    }
    return _first(reasons)


def model_forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """As in verl, entry t is for token t + 1. Entries outside the loss mask are 0."""
    call = _arguments(original, args, kwargs)
    gpt, ids, planned = unwrap(call.model), call.input_ids, _path.get()
    obstacle, cost = planned or _choose([gpt])
    if why := _call_obstacle(call) or obstacle:
        if planned and cost:
            raise RuntimeError(
                f"rlpack planned this batch for shared prefixes, which {why} rules out"
            )
        say(f"verl's forward is in use, with rlpack's packing, because of {why}")
        return original(*args, **kwargs)

    config, groups = gpt.config, gpt.pg_collection
    thd, recipe = (
        call.data_format == "thd",
        "nvfp4" if config.fp4 else config.fp8_recipe if config.fp8 else "none",
    )
    spec = Spec(
        recipe={"custom": "nvfp4"}.get(
            recipe, getattr(recipe, "value", recipe)
        ),  # an unknown recipe: the widest
        tp=groups.tp.size(),
        cp=groups.cp.size(),
        sequence_parallel=config.sequence_parallel,
        total_multiple=call.pad_to_length_bucket or 1 if thd else 1,
        buckets=(call.forced_max_seqlen,) if call.forced_max_seqlen and not thd else (),
    )
    because = f", because of {why}" if (why := None if cost else sharing_obstacle(gpt)) else ""
    say(
        f"rlpack's forward is in use, {'with' if cost and thd else 'without'} shared prefixes{because}"
    )
    if thd:
        packed = preprocess_thd(ids, None, spec, groups.cp.rank(), share_prefix=cost or False)
    else:
        packed = preprocess_bshd(ids, None, spec, groups.cp.rank())
    if not gpt.post_process:
        return run_packed(call.model, packed)
    ragged = packed.ragged
    if call.value_model:
        return packed.unpack(run_packed(call.model, packed).squeeze(-1), group=groups.cp)

    inputs = call.logits_processor_args
    each = ragged.tokens(inputs["temperature"]).roll(1).clamp(min=1e-8)
    temperature = float(each[0]) if (each == each[0]).all() else ragged.restore(each)
    out: Any = actor_forward(
        call.model, packed, _response_mask(ragged, inputs), temperature=temperature
    )
    names = (
        ["log_probs", "entropy"]
        if call.logits_processor.keywords["calculate_entropy"]
        else ["log_probs"]
    )
    return {name: ragged.restore(getattr(out, name).values().roll(-1)) for name in names}


def _response_mask(ragged: Ragged, inputs: dict[str, Any]) -> Tensor | None:
    """verl's loss mask covers the end of each sample: jagged, or padded beside a mask of its own."""
    mask, real = inputs.get("loss_mask"), inputs.get("response_attention_mask")
    if mask is None or not (mask.is_nested or real is not None):
        return None
    responses = Ragged.of(mask, None if mask.is_nested else real)
    if len(responses.lengths) != len(ragged.lengths) or (responses.lengths > ragged.lengths).any():
        raise ValueError(
            f"loss_mask has lengths {responses.lengths}, but input_ids has {ragged.lengths}"
        )
    whole = torch.zeros(ragged.starts[-1], dtype=torch.bool, device=mask.device)
    places = ranges(ragged.starts[1:] - responses.lengths, responses.lengths)
    whole[upload(places, mask.device)] = responses.tokens(mask).bool()
    return ragged.restore(whole)


def masked_forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """verl's forward for padded input refuses BSHD with FP8, for want of the padding that we now supply."""
    call = _arguments(original, args, kwargs)
    gpt = unwrap(call.model)
    if call.data_format != "bshd" or gpt.config.fp8 is None:
        return original(*args, **kwargs)
    config = SimpleNamespace(sequence_parallel=gpt.config.sequence_parallel, fp8=None)
    without_fp8 = SimpleNamespace(
        pre_process=gpt.pre_process, post_process=gpt.post_process, config=config
    )
    padded = functools.partial(packers.preprocess_bshd, use_fp8_padding=True)
    with mock.patch.dict(
        original.__globals__, unwrap_model=lambda _: without_fp8, preprocess_bshd=padded
    ):
        return original(*args, **kwargs)


def masked_forward_for(
    original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Callable[..., Any]:
    return functools.partial(masked_forward, original(*args, **kwargs))
