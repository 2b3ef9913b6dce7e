"""DeepSeek-V3, and the models that use its config, such as Kimi K2 and Moonlight."""

from typing import Any

from rlpack.errors import UnsupportedError
from rlpack.models.family import (
    LLAMA_LAYER,
    ROWS,
    Attention,
    BiasedRouting,
    Experts,
    Family,
    Fused,
    WeightNames,
    shared_expert_names,
)

EXPERTS_THAT_RANK_A_GROUP = 2

LAYER = {
    **LLAMA_LAYER,
    **shared_expert_names("mlp.shared_experts"),
    "self_attention.q_proj": Fused(("self_attn.q_proj",), ROWS),
    "self_attention.q_a_proj": Fused(("self_attn.q_a_proj",), keeps_precision=True),
    "self_attention.q_a_norm": Fused(("self_attn.q_a_layernorm",)),
    "self_attention.q_b_proj": Fused(("self_attn.q_b_proj",), ROWS),
    "self_attention.kv_a_proj": Fused(("self_attn.kv_a_proj_with_mqa",), keeps_precision=True),
    "self_attention.kv_a_norm": Fused(("self_attn.kv_a_layernorm",)),
    "self_attention.kv_b_proj": Fused(("self_attn.kv_b_proj",), ROWS),
}


def _experts(config: Any) -> Experts:
    per_token = config.num_experts_per_tok
    # Megatron's router always normalises, and ranks a group by per_token // topk_group experts.
    if not config.norm_topk_prob or per_token == 1:
        raise UnsupportedError("deepseek_v3 needs norm_topk_prob, and several experts for a token")
    chooses_groups = config.topk_group < config.n_group
    if chooses_groups and per_token // config.topk_group != EXPERTS_THAT_RANK_A_GROUP:
        raise UnsupportedError(
            f"num_experts_per_tok={per_token} with topk_group={config.topk_group} is not "
            f"implemented: it needs {EXPERTS_THAT_RANK_A_GROUP} experts for each group"
        )
    routing = BiasedRouting(
        scale=config.routed_scaling_factor,
        groups=config.n_group if chooses_groups else None,
        groups_per_token=config.topk_group if chooses_groups else None,
    )
    return Experts(
        count=config.n_routed_experts,
        per_token=per_token,
        width=config.moe_intermediate_size,
        normalized=True,
        shared_width=config.moe_intermediate_size * config.n_shared_experts,
        dense_layers=config.first_k_dense_replace,
        biased=routing,
    )


FAMILY = Family(
    model_type="deepseek_v3",
    attention=Attention.LATENT,
    experts=_experts,
    names=WeightNames(layer=LAYER),
)
