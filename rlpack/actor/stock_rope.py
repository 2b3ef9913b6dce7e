"""The rotary embedding of a Megatron model, as rlpack's attention applies it by position."""

from dataclasses import replace
from typing import Any

from megatron.core.models.common.embeddings.yarn_rotary_pos_embedding import (
    _yarn_get_concentration_factor_from_config,
)

from rlpack.actor.mixers.stock import is_latent
from rlpack.ops.layers import Rope


def rope_of_model(gpt: Any) -> Rope | None:
    """None for a model whose positions are not rotary."""
    for layer in gpt.decoder.layers:
        block = layer.self_attention
        if is_latent(block):
            # It has put the two halves of each pair apart by the time that its core gets them.
            rope = _of_embedding(block.rotary_pos_emb)
            return replace(rope, interleaved=False, first=gpt.config.qk_head_dim)
    if gpt.position_embedding_type not in ("rope", "yarn"):
        return getattr(gpt.config, "rlpack_rope", None)
    gain = _yarn_get_concentration_factor_from_config(gpt.config)
    return replace(_of_embedding(gpt.rotary_pos_emb), scale=gain)


def _of_embedding(stock: Any) -> Rope:
    if type(stock).__name__ == "YarnRotaryEmbedding":
        angles, gain = stock.get_emb(2)
        inverse_frequencies, _same_again = angles[1].flatten().chunk(2)  # those of position 1
        return Rope(inverse_frequencies, gain)
    inverse_frequencies = stock.inv_freq / (stock.seq_len_interpolation_factor or 1)
    return Rope(inverse_frequencies, interleaved=stock.rotary_interleaved)
