"""The norm of a model without Transformer Engine."""

from typing import Any

import torch
from torch import Tensor, nn

from rlpack.ops.layers import rms_norm


class RMSNorm(nn.Module):
    """It can be sequence-parallel, and can store its gain less 1, as Qwen3.5 does."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.is_centered = config.layernorm_zero_centered_gamma
        stored = 0.0 if self.is_centered else 1.0
        self.weight = nn.Parameter(torch.full((hidden_size,), stored, dtype=config.params_dtype))
        # Megatron then sums its gradient over the tensor-parallel ranks.
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> Tensor:
        if not self.is_centered:
            return rms_norm(hidden, self.weight, self.eps)
        # In bf16, adding 1 to the weight first would round most of its digits away.
        unit = rms_norm(hidden, torch.ones_like(self.weight), self.eps)
        return unit.addcmul(unit, self.weight)
