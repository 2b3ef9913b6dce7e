"""A cache and an attention function for transformers that decode without copying the cache.

The stock pair copies it once to append a token, and again to repeat its heads for the queries.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface, Cache, DynamicLayer
from transformers.cache_utils import LinearAttentionLayer

from rlpack.models.family import DELTA_NET

ATTENTION = "rlpack_decoding"
# A full cache grows by a quarter, and by at least this many tokens, but no more than doubles.
LEAST_GROWTH = 256
GROWTH_DIVISOR = 4

Pair = tuple[Tensor, Tensor]
"""Keys and values [heads, tokens, d], or a recurrent layer's last inputs and state."""


class Memory(NamedTuple):
    """All that the model has made of one sequence so far."""

    tokens: np.ndarray
    layers: list[Pair]


class _AttentionLayer(DynamicLayer):
    """`keys` and `values` are views of `rooms`, [samples, heads, tokens, d] with some spare."""

    keys: Tensor
    values: Tensor
    rooms: list[Tensor]

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> Pair:
        start = self.get_seq_length()
        end = start + keys.shape[2]
        if start == 0 or end > self.rooms[0].shape[2]:
            size = end + min(start, max(LEAST_GROWTH, start // GROWTH_DIVISOR))
            rooms = [x.new_empty(*x.shape[:2], size, x.shape[3]) for x in (keys, values)]
            for room, old in zip(rooms, self.rooms if start else (), strict=False):
                room[:, :, :start] = old[: len(keys), :, :start]
            self.rooms = rooms
        self.keys, self.values = (room[: len(keys), :, :end] for room in self.rooms)
        self.keys[:, :, start:] = keys
        self.values[:, :, start:] = values
        self.is_initialized = True
        return self.keys, self.values

    def restore(self, pairs: Sequence[Pair], width: int) -> None:
        """Put each sample's keys and values at the end of `width` columns."""
        self.rooms = []
        for parts in zip(*pairs, strict=True):
            heads, _, size = parts[0].shape
            room = parts[0].new_zeros(len(parts), heads, width + LEAST_GROWTH, size)
            for row, part in enumerate(parts):
                room[row, :, width - part.shape[1] : width] = part
            self.rooms.append(room)
        self.keys, self.values = (room[:, :, :width] for room in self.rooms)
        self.is_initialized = True

    def of_sample(self, row: int, columns: Tensor) -> Pair:
        return self.keys[row].index_select(1, columns), self.values[row].index_select(1, columns)

    def keep(self, origins: Tensor, gaps: Tensor) -> None:
        for used in self.keys, self.values:
            used[gaps] = used[origins[gaps]]


class _RecurrentLayer(LinearAttentionLayer):
    """With the methods of `_AttentionLayer`."""

    def restore(self, pairs: Sequence[Pair], width: int) -> None:
        inputs, states = (torch.stack(parts) for parts in zip(*pairs, strict=True))
        self.update_conv_state(inputs)
        self.update_recurrent_state(states)

    def of_sample(self, row: int, columns: Tensor) -> Pair:
        inputs, states = tree_leaves([self.conv_states, self.recurrent_states])
        return inputs[row].clone(), states[row].clone()

    def keep(self, origins: Tensor, gaps: Tensor) -> None:
        self.reorder_cache(origins)


def recurrent_layers(config: Any) -> list[bool]:
    """For each layer of a text model, whether it keeps a state in place of keys and values."""
    kinds = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
    return [kind == DELTA_NET for kind in kinds]


class BatchCache(Cache):
    """A cache that appends in place, and that samples join and leave.

    Args:
        config: The model's.
        memories: What each sample has seen, padded on the left. With none, the cache is empty.
    """

    def __init__(self, config: Any, memories: Sequence[Memory] = ()) -> None:
        kinds = recurrent_layers(config)
        layers = [
            _RecurrentLayer() if is_recurrent else _AttentionLayer() for is_recurrent in kinds
        ]
        super().__init__(layers=layers)
        self._first_attention = kinds.index(False)
        if not memories:
            return
        width = max(len(memory.tokens) for memory in memories)
        for number, layer in enumerate(self.layers):
            layer.restore([memory.layers[number] for memory in memories], width)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """A restored recurrent layer does not know how many tokens it has seen."""
        return self.layers[self._first_attention].get_seq_length()

    def memory(self, row: int, tokens: np.ndarray, mask: Tensor) -> Memory:
        """A copy for one sample, which has seen these tokens in the columns under its mask."""
        columns = mask.nonzero()[:, 0]
        return Memory(tokens, [layer.of_sample(row, columns) for layer in self.layers])

    def keep(self, goes_on: Tensor) -> Tensor:
        """Keep the samples under a boolean mask, and return where each came from.

        The last ones move into the gaps, so that most stay where they are.
        """
        survivors = goes_on.nonzero()[:, 0]
        count = len(survivors)
        gaps = (~goes_on[:count]).nonzero()[:, 0]
        origins = torch.arange(count, device=goes_on.device)
        origins[gaps] = survivors[count - len(gaps) :]
        for layer in self.layers:
            layer.keep(origins, gaps)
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
    return output.reshape(samples, 1, heads, -1), None


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, AttentionMaskInterface()["sdpa"])
