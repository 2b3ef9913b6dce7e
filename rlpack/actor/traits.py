"""Read a Megatron model's traits. `rlpack.models.sharing` says what each of them rules out."""

from collections.abc import Iterator, Mapping
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from torch import nn

from rlpack.actor.attention import RunAttention, is_te
from rlpack.actor.mixers.base import Mixer
from rlpack.actor.mixers.stock import is_delta_net, is_latent
from rlpack.models.sharing import Obstacle, Support, Trait

# A `TransformerConfig` field, and the trait that it shows when it is set to anything but off.
SETTINGS = {
    "mtp_num_layers": Trait.MULTI_TOKEN_PREDICTION,
    "use_mup": Trait.CHANGED_LOGITS,
    "final_logit_softcapping": Trait.CHANGED_LOGITS,
    "defer_embedding_wgrad_compute": Trait.OTHER_HEAD,
    "fp8_output_proj": Trait.OTHER_HEAD,
    "window_size": Trait.SLIDING_WINDOW,
    "softmax_type": Trait.ATTENTION_SINKS,
    "cache_mla_latents": Trait.OTHER_ATTENTION,
    "moe_num_hash_layers": Trait.BATCH_ROUTING,
    "attn_logit_softcapping": Trait.CAPPED_ATTENTION,
    "no_rope_freq": Trait.OTHER_POSITIONS,
    "fused_single_qkv_rope": Trait.OTHER_POSITIONS,
    "qk_clip": Trait.OTHER_ATTENTION,
    "cuda_graph_impl": Trait.OTHER_ATTENTION,
    "moe_expert_capacity_factor": Trait.BATCH_ROUTING,
    "moe_input_jitter_eps": Trait.BATCH_ROUTING,
}
SETTINGS_IN_TRAINING = {
    "attention_dropout": Trait.ATTENTION_DROPOUT,
    "hidden_dropout": Trait.DROPOUT,
}
OFF = (None, False, "none", "vanilla")  # False also equals 0

POSITION_TYPES = ("none", "rope", "yarn", "learned_absolute")
ROTARY_TYPES = {"rope": "RotaryEmbedding", "yarn": "YarnRotaryEmbedding"}
CAUSAL_MASKS = (AttnMaskType.causal, AttnMaskType.padding_causal)
BATCH_ROUTING_METHODS = ("sinkhorn", "quantile_balancing")
# Subclasses with a `forward` of their own that gives the same logits.
PLAIN_HEADS = ("LinearCrossEntropyModule",)


def support_of(gpt: Any) -> Support:
    """Which parts of rlpack are exact on this stage of an unwrapped Megatron model."""
    name = type(gpt).__name__
    if not hasattr(gpt, "position_embedding_type"):
        return Support(name, (Obstacle(Trait.UNKNOWN_MODEL, "it is not a GPTModel"),))
    obstacles = [
        *_head(gpt),
        *_positions(gpt),
        *_attention(gpt),
        *_settings(gpt.config, SETTINGS),
        *_settings(gpt.config, SETTINGS_IN_TRAINING if gpt.training else {}),
        *_balancing(gpt),
    ]
    return Support(name, tuple(obstacles))


def _settings(config: Any, traits: Mapping[str, Trait]) -> Iterator[Obstacle]:
    for name, trait in traits.items():
        value = getattr(config, name, None)
        if value not in OFF:
            yield Obstacle(trait, f"{name}={value!r}")


def _head(gpt: Any) -> Iterator[Obstacle]:
    if not gpt.post_process or isinstance(gpt.output_layer, nn.Linear):  # the latter is a critic's
        return
    kind = type(gpt.output_layer)
    defines_forward = next(base for base in kind.__mro__ if "forward" in vars(base))
    is_plain = (
        defines_forward is tensor_parallel.ColumnParallelLinear
        or defines_forward.__name__ in PLAIN_HEADS
    )
    if not is_plain or gpt.output_layer.bias is not None:
        yield Obstacle(Trait.OTHER_HEAD, f"an output_layer of type {kind.__name__}")


def _positions(gpt: Any) -> Iterator[Obstacle]:
    kind = gpt.position_embedding_type
    if kind not in POSITION_TYPES:
        yield Obstacle(Trait.OTHER_POSITIONS, f"position_embedding_type={kind!r}")
    elif kind in ROTARY_TYPES and not gpt.config.multi_latent_attention:
        rotary = type(getattr(gpt, "rotary_pos_emb", None)).__name__
        if rotary != ROTARY_TYPES[kind]:
            yield Obstacle(Trait.OTHER_POSITIONS, f"rotary_pos_emb of type {rotary}")


def _attention(gpt: Any) -> Iterator[Obstacle]:
    for layer in gpt.decoder.layers:
        block = getattr(layer, "self_attention", layer)
        if isinstance(block, Mixer) or is_delta_net(block):
            continue
        core = getattr(block, "core_attention", block)
        if gpt.config.multi_latent_attention and not is_latent(block):
            yield Obstacle(Trait.OTHER_ATTENTION, f"attention of type {type(block).__name__}")
        elif type(core) not in (RunAttention, DotProductAttention) and not is_te(core):
            yield Obstacle(Trait.OTHER_ATTENTION, f"attention of type {type(core).__name__}")
        elif block.attn_mask_type not in CAUSAL_MASKS:
            yield Obstacle(Trait.NOT_CAUSAL, f"attn_mask_type={block.attn_mask_type.name}")


def _balancing(gpt: Any) -> Iterator[Obstacle]:
    config = gpt.config
    if not config.num_moe_experts:
        return
    method = config.moe_router_load_balancing_type
    if method in BATCH_ROUTING_METHODS:
        yield Obstacle(Trait.BATCH_ROUTING, f"moe_router_load_balancing_type={method!r}")
    if not gpt.training:
        return

    names = ["moe_z_loss_coeff"]
    if method != "none":
        names.append("moe_aux_loss_coeff")
    if config.moe_router_enable_expert_bias:
        names.append("moe_router_bias_update_rate")
    statistics = list(_settings(config, dict.fromkeys(names, Trait.ROUTER_STATISTICS)))
    yield from statistics
    # Without its layer, the router would not know which micro-batch it is given.
    is_selective = config.recompute_granularity == "selective"
    if statistics and is_selective and "moe" in config.recompute_modules:
        yield Obstacle(Trait.RECOMPUTED_ROUTER, "'moe' in recompute_modules")
