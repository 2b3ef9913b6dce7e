"""Read a Megatron model's traits. `rlpack.models.sharing` says what each of them rules out."""

from collections.abc import Iterator, Mapping
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from torch import nn

from rlpack.actor.attention import RunAttention, is_te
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
    "multi_latent_attention": Trait.LATENT_ATTENTION,
    "experimental_attention_variant": Trait.OTHER_LAYER,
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
    "moe_z_loss_coeff": Trait.ROUTER_STATISTICS,
    "moe_router_enable_expert_bias": Trait.ROUTER_STATISTICS,
}
OFF = (None, False, "none", "vanilla")  # False also equals 0

POSITION_TYPES = ("none", "rope", "learned_absolute")
CAUSAL_MASKS = (AttnMaskType.causal, AttnMaskType.padding_causal)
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
    elif kind == "rope":
        rotary = type(getattr(gpt, "rotary_pos_emb", None)).__name__
        if rotary != "RotaryEmbedding":
            yield Obstacle(Trait.OTHER_POSITIONS, f"rotary_pos_emb of type {rotary}")


def _attention(gpt: Any) -> Iterator[Obstacle]:
    for layer in gpt.decoder.layers:
        block = getattr(layer, "self_attention", layer)
        core = getattr(block, "core_attention", block)
        if type(core) not in (RunAttention, DotProductAttention) and not is_te(core):
            yield Obstacle(Trait.OTHER_ATTENTION, f"attention of type {type(core).__name__}")
        elif block.attn_mask_type not in CAUSAL_MASKS:
            yield Obstacle(Trait.NOT_CAUSAL, f"attn_mask_type={block.attn_mask_type.name}")


def _balancing(gpt: Any) -> Iterator[Obstacle]:
    config = gpt.config
    method = config.moe_router_load_balancing_type
    if not config.num_moe_experts or method == "none":
        return
    if method == "sinkhorn":
        yield Obstacle(Trait.BATCH_ROUTING, "moe_router_load_balancing_type='sinkhorn'")
    elif gpt.training:
        yield from _settings(config, {"moe_aux_loss_coeff": Trait.ROUTER_STATISTICS})
