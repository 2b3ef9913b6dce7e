"""rlpack's forward pass behind the signatures that verl's Megatron engine calls."""

import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rlpack.actor.forward import actor_forward, run_packed, unwrap
from rlpack.errors import InputError, UnsupportedError
from rlpack.integrations.verl import packers
from rlpack.integrations.verl.calls import named_arguments
from rlpack.integrations.verl.choice import choose, current_choice, first_that_holds, say
from rlpack.ops.patching import replaced
from rlpack.packing.arrays import ranges, upload
from rlpack.packing.packed import preprocess_bshd, preprocess_thd
from rlpack.packing.ragged import Ragged
from rlpack.packing.recipes import RECIPES
from rlpack.packing.spec import Spec

WIDEST_RECIPE = "nvfp4"
LEAST_TEMPERATURE = 1e-8  # verl's own floor


def model_forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """As in verl, entry t is for token t + 1. Entries outside the loss mask are 0."""
    call = named_arguments(original, args, kwargs)
    gpt = unwrap(call.model)
    planned = current_choice.get()
    choice = planned or choose([gpt])
    not_ours = _call_obstacle(call) or choice.not_ours
    if not_ours:
        if planned is not None and planned.sharing is not None:
            raise UnsupportedError(
                f"rlpack planned this batch for shared prefixes, which {not_ours} rules out"
            )
        say(f"verl's forward is in use, with rlpack's packing, because of {not_ours}")
        return original(*args, **kwargs)

    cp_group = gpt.pg_collection.cp
    spec = _spec(gpt, call)
    if call.data_format == "thd":
        not_shared = choice.not_shared
        sharing = choice.sharing or False
        packed = preprocess_thd(call.input_ids, None, spec, cp_group.rank(), share_prefix=sharing)
    else:
        not_shared = "the BSHD layout"
        packed = preprocess_bshd(call.input_ids, None, spec, cp_group.rank())
    if not_shared:
        say(f"rlpack's forward is in use, without shared prefixes, because of {not_shared}")
    else:
        say("rlpack's forward is in use, with shared prefixes")

    if not gpt.post_process:
        return run_packed(call.model, packed)
    if call.value_model:
        return packed.unpack(run_packed(call.model, packed).squeeze(-1), group=cp_group)

    ragged = packed.ragged
    inputs = call.logits_processor_args
    response_mask = _response_mask(ragged, inputs)
    temperature = _temperature(ragged, inputs["temperature"])
    scores: Any = actor_forward(call.model, packed, response_mask, temperature=temperature)
    outputs = {"log_probs": scores.log_probs}
    if call.logits_processor.keywords["calculate_entropy"]:
        outputs["entropy"] = scores.entropy
    return {name: ragged.restore(output.values().roll(-1)) for name, output in outputs.items()}


def _call_obstacle(call: SimpleNamespace) -> str | None:
    processor = call.logits_processor
    options = getattr(processor, "keywords", {})
    processor_name = getattr(getattr(processor, "func", None), "__name__", "")
    is_verls_own = processor_name == "_lm_head_logits_processor"
    is_plain_critic = call.value_model and processor is None
    is_dynamic = call.local_cp_size is not None or call.router_padding_mask is not None
    reasons = {
        "vision input": call.vision_model or call.multi_modal_inputs,
        "multi-token prediction": call.mtp_enable_train,
        "distillation": options.get("distillation_use_topk") or options.get("distillation_only"),
        "calculate_sum_pi_squared": options.get("calculate_sum_pi_squared"),
        "a custom logits processor": not is_verls_own and not is_plain_critic,
        "dynamic context parallelism": is_dynamic,
        "contiguous context parallelism": call.cp_layout != "zigzag",
    }
    return first_that_holds(reasons)


def _spec(gpt: Any, call: SimpleNamespace) -> Spec:
    is_thd = call.data_format == "thd"
    total_multiple = call.pad_to_length_bucket if is_thd else None
    fixed_width = None if is_thd else call.forced_max_seqlen
    return Spec(
        recipe=_recipe(gpt.config),
        tp=gpt.pg_collection.tp.size(),
        cp=gpt.pg_collection.cp.size(),
        sequence_parallel=gpt.config.sequence_parallel,
        total_multiple=total_multiple or 1,
        buckets=(fixed_width,) if fixed_width else (),
    )


def _recipe(config: Any) -> str:
    if config.fp4:
        return "nvfp4"
    if not config.fp8:
        return "none"
    name = getattr(config.fp8_recipe, "value", config.fp8_recipe)  # an enum, or its text
    return name if name in RECIPES else WIDEST_RECIPE


def _temperature(ragged: Ragged, given: Tensor) -> float | Tensor:
    """One number if it can be, since only then do samples share their predictions."""
    each = ragged.tokens(given).roll(1).clamp(min=LEAST_TEMPERATURE)
    if (each == each[0]).all():
        return float(each[0])
    return ragged.restore(each)


def _response_mask(ragged: Ragged, inputs: dict[str, Any]) -> Tensor | None:
    """verl's loss mask covers the end of each sample: jagged, or padded beside its own mask."""
    loss_mask = inputs.get("loss_mask")
    padding_mask = inputs.get("response_attention_mask")
    if loss_mask is None or (not loss_mask.is_nested and padding_mask is None):
        return None
    responses = Ragged.of(loss_mask, None if loss_mask.is_nested else padding_mask)
    same_count = len(responses.lengths) == len(ragged.lengths)
    if not same_count or (responses.lengths > ragged.lengths).any():
        raise InputError(
            f"loss_mask has lengths {responses.lengths}, but input_ids has {ragged.lengths}"
        )
    response_starts = ragged.starts[1:] - responses.lengths
    places = upload(ranges(response_starts, responses.lengths), loss_mask.device)
    whole = torch.zeros(ragged.starts[-1], dtype=torch.bool, device=loss_mask.device)
    whole[places] = responses.tokens(loss_mask).bool()
    return ragged.restore(whole)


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
