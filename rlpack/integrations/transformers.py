"""Packed, prefix-shared log-probs for a Hugging Face causal LM, with no Megatron.

The model is called as a whole, once, so DDP and FSDP see an ordinary forward pass. Its attention
function and its LM head recognise rlpack's call and are unchanged for any other.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from rlpack.ops.attention import attention
from rlpack.ops.chunks import ChunkTable
from rlpack.ops.head import Head, LogProbs
from rlpack.ops.patching import replaced
from rlpack.ops.runs import Runs
from rlpack.ops.scoring import Scores, score_tokens, spread
from rlpack.packing.batch import Request, check_ids
from rlpack.packing.cost import Cost
from rlpack.packing.packed import Packed, preprocess_thd
from rlpack.packing.spec import Spec


class _Call:
    """Not a dataclass, which FSDP would copy when it casts a layer's inputs."""

    def __init__(self, runs: Runs) -> None:
        self.runs, self.layers = runs, 0


def log_probs(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    response_mask: Tensor | None = None,
    *,
    temperature: float | Tensor = 1.0,
    share_prefix: bool = True,
    spec: Spec = Spec(recipe="none"),
    chunks: ChunkTable | None = None,
) -> LogProbs:
    """[B, S] or jagged, differentiable: entry t is for token t given those before it, 0 outside `response_mask`.

    The batch runs as one micro-batch. A model that rlpack would get wrong raises a ValueError.
    """
    lm: Any = next((m for m in model.modules() if isinstance(m, PreTrainedModel)), None)
    if lm is None or lm.get_output_embeddings() is None:
        raise ValueError(
            f"{type(model).__name__} is not, and does not wrap, a transformers causal LM"
        )
    config, layer = lm.config, lm.get_output_embeddings()
    packed = preprocess_thd(
        input_ids, attention_mask, spec, share_prefix=share_prefix and Cost.from_config(config)
    )
    request = Request.of(packed.ragged, response_mask, temperature)
    check_ids(packed.token_ids.cpu().numpy(), config.vocab_size)
    _check(lm, packed)
    call = _Call(Runs.of(packed.index))
    _intercept_attention(lm)
    found: list[tuple[Scores, int]] = []

    def score(hidden: Tensor) -> Tensor:
        device = hidden.device.type
        dtype = (
            torch.get_autocast_dtype(device)
            if torch.is_autocast_enabled(device)
            else layer.weight.dtype
        )
        scores = score_tokens(
            hidden[0].to(dtype), layer.weight.to(dtype), packed, request, Head(chunks=chunks)
        )
        found.append((scores, scores.values._version))
        return scores.values

    def checked(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Look at the logits here, since a wrapper may go on to copy or cast them."""
        out, (scores, version) = forward(*args, **kwargs), found[0]
        if out.logits.data_ptr() != scores.values.data_ptr() or out.logits._version != version:
            raise ValueError(
                f"{type(lm).__name__} scales or caps its logits, which rlpack's head does not implement"
            )
        return out

    no_mask = torch.empty(
        1, 1, 0, 0, dtype=torch.bool, device=packed.device
    )  # a 4-D mask is passed on unread
    with replaced(layer, "forward", score), replaced(lm, "forward", partial(checked, lm.forward)):
        arguments = {
            "input_ids": packed.input_ids.long(),
            "position_ids": packed.position_ids,
            "rlpack": call,
        }
        passed = model(**arguments, attention_mask=no_mask, use_cache=False).logits
    if call.layers != config.num_hidden_layers:
        raise ValueError(
            f"only {call.layers} of the model's {config.num_hidden_layers} layers use plain attention"
        )
    scores = found[0][0]
    values = scores.values.detach() + (
        passed - passed.detach()
    )  # fp32, with the gradient going through the wrappers
    return LogProbs(
        *map(packed.ragged.restore, spread(scores.tokens, values, len(request.wanted)).unbind())
    )


def _check(lm: Any, packed: Packed) -> None:
    config, layer, longest = (
        lm.config,
        lm.get_output_embeddings(),
        packed.index.lengths.max(initial=0),
    )
    rope = str(getattr(config, "rope_parameters", ""))
    kinds = set(getattr(config, "layer_types", None) or ()) - {
        "full_attention",
        "sliding_attention",
    }
    dropout = packed.shared and any(
        isinstance(m, nn.Dropout) and m.training and m.p for m in lm.modules()
    )
    obstacles = {
        "an attention of its own": not lm.is_backend_compatible(),
        f"layer_types {sorted(kinds)}": kinds,
        "an LM head that is not a plain matrix": type(layer).forward is not nn.Linear.forward
        or layer.bias is not None,
        "a rope_type that depends on the batch": "dynamic" in rope or "longrope" in rope,
        "latent attention": getattr(config, "kv_lora_rank", None),
        "attn_logit_softcapping": getattr(config, "attn_logit_softcapping", None),
        "output_router_logits": getattr(config, "output_router_logits", False),
        "a sliding_window shorter than the samples": (
            getattr(config, "sliding_window", None) or longest
        )
        < longest,
        "dropout on a shared prefix: turn it off, or pass share_prefix=False": dropout,
    }
    if why := next((name for name, holds in obstacles.items() if holds), None):
        raise ValueError(f"rlpack cannot run {type(lm).__name__} with {why}")


def _intercept_attention(lm: Any) -> None:
    """It stays in place, since gradient checkpointing calls the attention again in the backward pass."""
    if (
        lm.config._attn_implementation == "eager"
    ):  # the one implementation that is not in the registry
        lm.set_attn_implementation("sdpa")
    stock = ALL_ATTENTION_FUNCTIONS[name := lm.config._attn_implementation]
    if getattr(stock, "func", None) is not _attend:
        ALL_ATTENTION_FUNCTIONS[name] = partial(_attend, stock)


def _attend(
    stock: Callable[..., Any],
    module: nn.Module,
    *args: Any,
    rlpack: _Call | None = None,
    **kwargs: Any,
) -> Any:
    if rlpack is None:
        return stock(module, *args, **kwargs)
    for name in "softcap", "s_aux", "position_bias", "dropout":
        if isinstance(value := kwargs.get(name), Tensor) or value:
            raise ValueError(f"rlpack's attention does not implement {name}")
    if not getattr(module, "is_causal", True):
        raise ValueError("rlpack's attention is causal, and this model's is not")
    rlpack.layers += 1
    query, key, value = (x[0].transpose(0, 1).to(args[2].dtype).contiguous() for x in args[:3])
    return attention(query, key, value, rlpack.runs, kwargs.get("scaling"))[None], None
