"""A KV cache and an attention function for transformers that decode without copying the cache.

The stock pair copies it once to append a token, and again to repeat its heads for the queries.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache, DynamicLayer

ATTENTION = "rlpack_decoding"
# A full cache grows by a quarter, and by at least this many tokens, but no more than doubles.
LEAST_GROWTH = 256
GROWTH_DIVISOR = 4


class _Layer(DynamicLayer):
    """`keys` and `values` are views of `room`, [2, samples, heads, tokens, d], with some spare."""

    keys: Tensor
    values: Tensor
    room: Tensor

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        samples, heads, new_tokens, width = keys.shape
        start = self.get_seq_length()
        end = start + new_tokens
        if start == 0 or end > self.room.shape[3]:
            spare = min(start, max(LEAST_GROWTH, start // GROWTH_DIVISOR))
            room = keys.new_empty(2, samples, heads, end + spare, width)
            if start:
                room[..., :start, :] = self.room[:, :samples, :, :start]
            self.room = room
        self.keys, self.values = self.room[:, :samples, :, :end]
        self.keys[:, :, start:] = keys
        self.values[:, :, start:] = values
        self.is_initialized = True
        return self.keys, self.values


class KvCache(Cache):
    """A cache that appends in place, and lets samples multiply and leave."""

    def __init__(self) -> None:
        super().__init__(layer_class_to_replicate=_Layer)

    def repeat(self, times: int) -> None:
        """Make each sample `times` consecutive ones."""
        for layer in self.layers:
            layer.room = layer.room.repeat_interleave(times, 1)

    def keep(self, goes_on: Tensor) -> Tensor:
        """Keep the samples under a boolean mask, and return where each came from.

        The last ones move into the gaps, so that most stay where they are.
        """
        survivors = goes_on.nonzero()[:, 0]
        count = len(survivors)
        gaps = (~goes_on[:count]).nonzero()[:, 0]
        moved = survivors[count - len(gaps) :]
        for layer in self.layers:
            used = layer.room[..., : layer.get_seq_length(), :]
            used[:, gaps] = used[:, moved]
        origins = torch.arange(count, device=goes_on.device)
        origins[gaps] = moved
        return origins


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> Any:
    """One token's query heads go in as several queries of the key head that they share."""
    samples, heads, tokens, width = query.shape
    if tokens > 1:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)
    grouped = query.reshape(samples, key.shape[1], -1, width)
    output = F.scaled_dot_product_attention(grouped, key, value, mask, scale=options["scaling"])
    return output.reshape(samples, 1, heads, width), None


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, AttentionMaskInterface()["sdpa"])
