"""A KV cache and an attention function for transformers, which decode a token without copying the cache.

The stock pair copies it once to append the token, and again to repeat its heads for the queries.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache, DynamicLayer

ATTENTION = "rlpack_decoding"
ROOM = 256  # tokens by which a full cache grows, at least


class _Layer(DynamicLayer):
    """`keys` and `values` are views of [2, samples, heads, tokens, d] that has room to spare."""

    keys: Tensor
    values: Tensor

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end, (samples, heads, _count, d) = start + keys.shape[2], keys.shape
        if start == 0 or end > self.room.shape[3]:
            room = keys.new_empty(2, samples, heads, end + min(start, max(ROOM, start // 4)), d)
            if start:
                room[..., :start, :] = self.room[:, :samples, :, :start]
            self.room: Tensor = room
        self.keys, self.values = self.room[:, :samples, :, :end]
        self.keys[:, :, start:], self.values[:, :, start:] = keys, values
        self.is_initialized = True
        return self.keys, self.values


class KvCache(Cache):
    def __init__(self) -> None:
        super().__init__(layer_class_to_replicate=_Layer)

    def repeat(self, times: int) -> None:
        """Make each sample `times` consecutive ones."""
        for layer in self.layers:
            layer.room = layer.room.repeat_interleave(times, 1)

    def keep(self, going: Tensor) -> Tensor:
        """Keep the samples under a mask, moving the last into the gaps. Returns where each came from."""
        order = going.nonzero()[:, 0]
        gaps = (~going[: len(order)]).nonzero()[:, 0]
        moved, order = order[len(order) - len(gaps) :], order.new_tensor(range(len(order)))
        order[gaps] = moved
        for layer in self.layers:
            used = layer.room[..., : layer.get_seq_length(), :]
            used[:, gaps] = used[:, moved]
        return order


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> Any:
    """One token's query heads go in as several queries of the key head that they share."""
    samples, heads, tokens, d = query.shape
    if tokens > 1:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)
    grouped = query.reshape(samples, key.shape[1], -1, d)
    out = F.scaled_dot_product_attention(grouped, key, value, mask, scale=options["scaling"])
    return out.reshape(samples, 1, heads, d), None


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, AttentionMaskInterface()["sdpa"])
