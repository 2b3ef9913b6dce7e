"""Let Megatron's own gated delta net and latent attention run rlpack's micro-batches.

A model's state is unchanged, and so are its other calls.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlpack.actor.mixers.delta_net import Projections, recur
from rlpack.ops.patching import replaced


def is_delta_net(block: Any) -> bool:
    """Whether a `self_attention` is Megatron's gated delta net, with the usual settings."""
    is_known = type(block).__name__ == "GatedDeltaNet"
    return is_known and block.use_qk_l2norm and block.act_fn is F.silu


def is_latent(block: Any) -> bool:
    """Whether a `self_attention` is Megatron's latent attention."""
    return type(block).__name__ == "MLASelfAttention"


def convert_mixers(gpt: Any) -> None:
    """Give each such block a `forward` that stays, since recomputation calls it again later."""
    for layer in gpt.decoder.layers:
        block = layer.self_attention
        if "rlpack_converted" in vars(block) or not (is_delta_net(block) or is_latent(block)):
            continue
        ours = _delta_net if is_delta_net(block) else _latent
        block.forward = partial(_either, partial(ours, block, block.forward), block.forward)
        block.rlpack_converted = True


def _either(ours: Callable[..., Any], stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    is_ours = hasattr(kwargs.get("packed_seq_params"), "rlpack")
    return (ours if is_ours else stock)(*args, **kwargs)


def _delta_net(block: Any, stock: Any, hidden: Tensor, *, packed_seq_params: Any, **_: Any) -> Any:
    projected, _no_bias = block.in_proj(hidden)
    heads = len(block.A_log)
    sizes = [len(block.conv1d.weight), heads * block.value_head_dim, heads, heads]
    mixed, gate, beta, decay = projected.split(sizes, dim=-1)
    inputs = Projections(mixed, beta, decay)
    out = recur(block, packed_seq_params.rlpack, inputs, block.conv1d.weight)
    normed = block.out_norm(out.reshape(-1, block.value_head_dim))
    return block.out_proj(normed.view(gate.shape) * F.silu(gate))


def _latent(block: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Its own RoPE restarts in each slot. So that turns by nothing, and rlpack's follows it."""
    with replaced(block, "rotary_pos_emb", _NoTurn(block.rotary_pos_emb)):
        return stock(*args, **kwargs)


class _NoTurn:
    """A rotary embedding whose angles are all 0."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock
        self.get_rotary_seq_len = stock.get_rotary_seq_len

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        angles = self._stock(*args, **kwargs)
        if isinstance(angles, Tensor):
            return torch.zeros_like(angles)
        return torch.zeros_like(angles[0]), 1.0  # YaRN gives a gain too

    def get_cached_cos_sin(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        cos, sin = self._stock.get_cached_cos_sin(*args, **kwargs)
        return torch.ones_like(cos), torch.zeros_like(sin)
