"""Megatron's routers on a padded micro-batch."""

from functools import partial
from typing import Any

from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from rlpack.actor.compat import VERSION

EXPERT_BIAS_MENDED = (0, 20)

# 0.16 reads this name, but defines it only with Transformer Engine.
vars(moe_utils).setdefault("te_general_gemm", None)


def router_mask(gpt: Any, padding_mask: Tensor) -> Tensor:
    """The `padding_mask` argument for this stage of a mixture of experts.

    All versions cut the mask for sequence parallelism on the first stage only.
    """
    if gpt.config.moe_router_enable_expert_bias and VERSION < EXPERT_BIAS_MENDED:
        for module in gpt.modules():
            if isinstance(module, TopKRouter):
                module._apply_expert_bias = partial(_count_real_tokens, module)
    if gpt.pre_process or not gpt.config.sequence_parallel:
        return padding_mask
    tp_group = gpt.pg_collection.tp
    return padding_mask.chunk(tp_group.size(), dim=1)[tp_group.rank()].contiguous()


def _count_real_tokens(router: Any, chosen: Tensor, padding_mask: Tensor | None = None) -> None:
    """Before 0.20, the expert bias broadcasts the padding mask along the wrong axis."""
    if padding_mask is not None:
        chosen = chosen & ~padding_mask[:, None]
    type(router)._apply_expert_bias(router, chosen)
