"""Qwen3.5, dense or with experts, as a text model or within its multimodal checkpoint."""

from dataclasses import replace
from typing import Any

from rlpack.models.family import (
    COLUMNS,
    LLAMA_LAYER,
    ROWS,
    Attention,
    Experts,
    Family,
    Fused,
    WeightNames,
    shared_expert_names,
)

LAYER = {
    **LLAMA_LAYER,
    **shared_expert_names("mlp.shared_expert"),
    "mlp.shared_experts.gate": Fused(("mlp.shared_expert_gate",), keeps_precision=True),
    "self_attention.q_proj": Fused(("self_attn.q_proj",), ROWS),
    "self_attention.k_proj": Fused(("self_attn.k_proj",), ROWS),
    "self_attention.v_proj": Fused(("self_attn.v_proj",), ROWS),
    "self_attention": Fused(("linear_attn",), ROWS),  # for A_log and dt_bias
    "self_attention.in_proj_qkv": Fused(("linear_attn.in_proj_qkv",), ROWS),
    "self_attention.in_proj_z": Fused(("linear_attn.in_proj_z",), ROWS),
    "self_attention.in_proj_b": Fused(("linear_attn.in_proj_b",), ROWS, keeps_precision=True),
    "self_attention.in_proj_a": Fused(("linear_attn.in_proj_a",), ROWS, keeps_precision=True),
    "self_attention.conv1d": Fused(("linear_attn.conv1d",), ROWS, keeps_precision=True),
    "self_attention.norm": Fused(("linear_attn.norm",)),
    "self_attention.out_proj": Fused(("linear_attn.out_proj",), COLUMNS),
}
MULTIMODAL_NAMES = WeightNames(
    embedding="model.language_model.embed_tokens.weight",
    final_norm="model.language_model.norm.weight",
    layer_prefix="model.language_model.layers.{layer}.",
    layer=LAYER,
    encoder_prefix="model.visual.",
)


def _experts(config: Any) -> Experts:
    return Experts(
        count=config.num_experts,
        per_token=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        normalized=True,
        shared_width=config.shared_expert_intermediate_size,
        has_shared_gate=True,
    )


DENSE = Family(
    model_type="qwen3_5_text",
    attention=Attention.GATED,
    has_delta_net=True,
    qk_norm=True,
    centered_norms=True,
    names=WeightNames(layer=LAYER),
)
WITH_EXPERTS = replace(DENSE, model_type="qwen3_5_moe_text", experts=_experts)
MULTIMODAL_DENSE = replace(DENSE, model_type="qwen3_5", names=MULTIMODAL_NAMES)
MULTIMODAL_WITH_EXPERTS = replace(WITH_EXPERTS, model_type="qwen3_5_moe", names=MULTIMODAL_NAMES)
