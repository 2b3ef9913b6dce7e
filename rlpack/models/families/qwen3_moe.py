"""Qwen3's mixtures of experts."""

from typing import Any

from rlpack.models.family import Experts, Family


def _experts(config: Any) -> Experts:
    return Experts(
        count=config.num_experts,
        per_token=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        normalized=config.norm_topk_prob,
    )


FAMILY = Family(model_type="qwen3_moe", qk_norm=True, experts=_experts)
