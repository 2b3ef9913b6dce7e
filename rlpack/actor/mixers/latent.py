"""DeepSeek's latent attention: queries, keys and values come through narrow bottlenecks."""

import math
from typing import Any

import torch
from torch import Tensor

from rlpack.actor.mixers.base import Matrix, Mixer
from rlpack.actor.norm import RMSNorm

LATENT_NORM_EPSILON = 1e-6  # whatever the config says of the other norms
YARN_SLOPE = 0.1


class LatentAttention(Mixer):
    """RoPE turns only the end of a head. All heads' keys have that end in common."""

    def build(self, source: Any) -> None:
        hidden = source.hidden_size
        heads = source.num_attention_heads // self.ranks
        self.latent_parts = [source.kv_lora_rank, source.qk_rope_head_dim]
        self.head_parts = [source.qk_nope_head_dim, source.v_head_dim]
        self.width = source.qk_nope_head_dim + source.qk_rope_head_dim
        self.scale = _yarn_gain(source.rope_parameters) ** 2 / math.sqrt(self.width)

        self.has_query_latent = source.q_lora_rank is not None
        if self.has_query_latent:
            self.q_a_proj = self._bottleneck(source.q_lora_rank, hidden)
            self.q_a_norm = RMSNorm(self.config, source.q_lora_rank, LATENT_NORM_EPSILON)
            self.q_b_proj = self.matrix(heads * self.width, source.q_lora_rank)
        else:
            self.q_proj = self.matrix(heads * self.width, hidden)
        self.kv_a_proj = self._bottleneck(sum(self.latent_parts), hidden)
        self.kv_a_norm = RMSNorm(self.config, source.kv_lora_rank, LATENT_NORM_EPSILON)
        self.kv_b_proj = self.matrix(heads * sum(self.head_parts), source.kv_lora_rank)
        self.linear_proj = self.matrix(hidden, heads * source.v_head_dim)

    def mix(self, hidden: Tensor, params: Any) -> Tensor:
        if self.has_query_latent:
            query = self.q_b_proj(self.for_own_heads(self.q_a_norm(self.q_a_proj(hidden))))
        else:
            query = self.q_proj(self.for_own_heads(hidden))
        query = query.unflatten(-1, (-1, self.width))

        latent, key_end = self.kv_a_proj(hidden).split(self.latent_parts, dim=-1)
        expanded = self.kv_b_proj(self.for_own_heads(self.kv_a_norm(latent)))
        key_start, value = expanded.unflatten(-1, (query.shape[2], -1)).split(self.head_parts, -1)
        key_end = self.for_own_heads(key_end.contiguous())[:, :, None]
        key = torch.cat([key_start, key_end.expand(*key_start.shape[:3], -1)], dim=-1)

        context = self.context(query, params)
        return self.linear_proj(context.attend_in_layer(self, query, key, value, self.scale))

    def _bottleneck(self, outputs: int, inputs: int) -> Matrix:
        """Whole on every rank, which applies it to its own rows."""
        matrix = self.matrix(outputs, inputs, keeps_precision=True)
        vars(matrix.weight)["sequence_parallel"] = self.config.sequence_parallel
        return matrix


def _yarn_gain(rope: dict[str, Any]) -> float:
    """What YaRN multiplies all of a query and all of a key by."""
    if rope["rope_type"] == "default" or rope["factor"] <= 1:
        return 1.0
    return 1 + YARN_SLOPE * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])
