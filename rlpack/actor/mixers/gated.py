"""Qwen3.5's attention, in which each head's output passes a gate."""

from typing import Any

from torch import Tensor

from rlpack.actor.mixers.base import Mixer
from rlpack.actor.norm import RMSNorm


class GatedAttention(Mixer):
    """Each head's rows of `q_proj` hold its query, and then its gate."""

    def build(self, source: Any) -> None:
        hidden = source.hidden_size
        self.width = source.head_dim
        queries = source.num_attention_heads // self.ranks * self.width
        keys = source.num_key_value_heads // self.ranks * self.width
        self.q_proj = self.matrix(2 * queries, hidden)
        self.k_proj = self.matrix(keys, hidden)
        self.v_proj = self.matrix(keys, hidden)
        self.linear_proj = self.matrix(hidden, queries)
        # By these names Megatron knows to add up their gradients over the ranks' heads.
        self.q_layernorm = RMSNorm(self.config, self.width, source.rms_norm_eps)
        self.k_layernorm = RMSNorm(self.config, self.width, source.rms_norm_eps)

    def mix(self, hidden: Tensor, params: Any) -> Tensor:
        hidden = self.for_own_heads(hidden)
        context = self.context(hidden, params)
        query, gate = self.q_proj(hidden).unflatten(-1, (-1, 2, self.width)).unbind(-2)
        key = self.k_proj(hidden).unflatten(-1, (-1, self.width))
        value = self.v_proj(hidden).unflatten(-1, (-1, self.width))
        out = context.attend_in_layer(self, self.q_layernorm(query), self.k_layernorm(key), value)
        return self.linear_proj(out * context.answered(self, gate).sigmoid().flatten(2))
