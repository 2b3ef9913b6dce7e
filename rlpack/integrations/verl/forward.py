"""rlpack's head, for Megatron batches that stay in verl's own micro-batches and share nothing."""

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from rlpack.actor.forward import actor_forward, run_packed, unwrap
from rlpack.actor.traits import support_of
from rlpack.integrations.notices import first_that_holds, say
from rlpack.integrations.verl import packers
from rlpack.integrations.verl.batches import LOGIT_OPTIONS
from rlpack.integrations.verl.calls import named_arguments
from rlpack.integrations.verl.megatron import spec_of
from rlpack.integrations.verl.samples import temperature_of, where_set
from rlpack.models.sharing import Part
from rlpack.ops.patching import replaced
from rlpack.packing.arrays import upload
from rlpack.packing.packed import Packed, preprocess_bshd, preprocess_thd
from rlpack.packing.ranks import from_every_rank

_head_obstacle: ContextVar[str | None] = ContextVar("head_obstacle", default=None)


def forward_backward_batch(original: Callable[..., Any], engine: Any, *args: Any) -> Any:
    """verl's method. Its stages must all pack alike, though only the last one can see the head."""
    gpt = unwrap(engine.module[-1])
    stages = from_every_rank(_own_head_obstacle(gpt), gpt.pg_collection.pp)
    token = _head_obstacle.set(stages[-1])
    try:
        return original(engine, *args)
    finally:
        _head_obstacle.reset(token)


def model_forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """As in verl, entry t is for token t + 1. Entries outside the loss mask are 0."""
    call = named_arguments(original, args, kwargs)
    gpt = unwrap(call.model)
    obstacle = _obstacle(gpt, call)
    if obstacle is not None:
        say(f"verl computes its own logits, because of {obstacle}")
        return original(*args, **kwargs)

    packed = _pack(gpt, call)
    if not gpt.post_process:
        return run_packed(call.model, packed)
    if call.value_model:
        values = run_packed(call.model, packed).squeeze(-1)
        return packed.unpack(values, group=gpt.pg_collection.cp)

    ragged = packed.ragged
    inputs = call.logits_processor_args
    wanted = where_set(ragged, inputs["loss_mask"], inputs["response_attention_mask"])
    response_mask = ragged.restore(upload(wanted, packed.device))
    temperature = temperature_of(ragged.tokens(inputs["temperature"]).roll(1))
    if isinstance(temperature, Tensor):
        temperature = ragged.restore(temperature)
    scores: Any = actor_forward(call.model, packed, response_mask, temperature=temperature)
    outputs = {"log_probs": scores.log_probs}
    if call.logits_processor.keywords["calculate_entropy"]:
        outputs["entropy"] = scores.entropy
    return {name: ragged.restore(output.values().roll(-1)) for name, output in outputs.items()}


def _obstacle(gpt: Any, call: SimpleNamespace) -> str | None:
    processor = call.logits_processor
    options = getattr(processor, "keywords", {})
    processor_name = getattr(getattr(processor, "func", None), "__name__", "")
    is_verls_own = processor_name == "_lm_head_logits_processor"
    is_plain_critic = call.value_model and processor is None
    is_dynamic = call.local_cp_size is not None or call.router_padding_mask is not None
    reasons = {f"{name}=True": options.get(name) for name in LOGIT_OPTIONS}
    reasons |= {
        "vision input": call.vision_model or call.multi_modal_inputs,
        "multi-token prediction": call.mtp_enable_train,
        "a custom logits processor": not is_verls_own and not is_plain_critic,
        "dynamic context parallelism": is_dynamic,
        "contiguous context parallelism": call.cp_layout != "zigzag",
        "router_replay": getattr(gpt.config, "moe_enable_routing_replay", False),
        "batch_invariant=True": getattr(gpt.config, "batch_invariant_mode", False),
    }
    return first_that_holds(reasons) or _head_obstacle.get() or _own_head_obstacle(gpt)


def _own_head_obstacle(gpt: Any) -> str | None:
    obstacle = support_of(gpt).obstacle(Part.HEAD)
    return None if obstacle is None else str(obstacle)


def _pack(gpt: Any, call: SimpleNamespace) -> Packed:
    cp_rank = gpt.pg_collection.cp.rank()
    if call.data_format == "thd":
        spec = spec_of(gpt, total_multiple=call.pad_to_length_bucket or 1)
        return preprocess_thd(call.input_ids, None, spec, cp_rank)
    spec = spec_of(gpt, buckets=(call.forced_max_seqlen,) if call.forced_max_seqlen else ())
    return preprocess_bshd(call.input_ids, None, spec, cp_rank)


def masked_forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """verl's forward for padded input refuses BSHD with FP8, for want of padding that we supply.

    It offers no way round that check, so for one call it is shown a model without FP8.
    """
    call = named_arguments(original, args, kwargs)
    gpt = unwrap(call.model)
    if call.data_format != "bshd" or gpt.config.fp8 is None:
        return original(*args, **kwargs)
    without_fp8 = SimpleNamespace(
        pre_process=gpt.pre_process,
        post_process=gpt.post_process,
        config=SimpleNamespace(sequence_parallel=gpt.config.sequence_parallel, fp8=None),
    )
    padding_packer = functools.partial(packers.preprocess_bshd, use_fp8_padding=True)
    module = sys.modules[original.__module__]
    with (
        replaced(module, "unwrap_model", lambda _: without_fp8),
        replaced(module, "preprocess_bshd", padding_packer),
    ):
        return original(*args, **kwargs)


def masked_forward_for(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In place of the function that makes that forward."""
    return functools.partial(masked_forward, original(*args, **kwargs))
