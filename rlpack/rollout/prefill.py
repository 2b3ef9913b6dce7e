"""Run a transformers model on the part of each prompt that it has not seen yet."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlpack.rollout.decoding import BatchCache, Memory, recurrent_layers

LONGEST_OVER_SHORTEST = 2
"""In one call, which bounds its padding. Up to `SHORT` tokens count as equally many."""
SHORT = 16


class Prefilled(NamedTuple):
    memory: Memory
    logits: Tensor
    """[vocabulary], for the response's first token."""


def prefill(
    model: Any, prompts: Sequence[np.ndarray], seen: Sequence[Memory | None]
) -> list[Prefilled]:
    """For each prompt, given what the model saw in the episode's turn before, if anything."""
    recurrent = recurrent_layers(model.config)
    usable = [
        _usable(memory, prompt, any(recurrent))
        for memory, prompt in zip(seen, prompts, strict=True)
    ]
    calls: dict[tuple[bool, int], list[int]] = defaultdict(list)
    for number, (prompt, memory) in enumerate(zip(prompts, usable, strict=True)):
        new = len(prompt) - (0 if memory is None else len(memory.tokens))
        # Padding between old and new tokens would change a recurrent state.
        must_be_equal = any(recurrent) and memory is not None
        size_class = (
            new if must_be_equal else int(np.emath.logn(LONGEST_OVER_SHORTEST, max(new, SHORT)))
        )
        calls[memory is None, size_class].append(number)

    results: dict[int, Prefilled] = {}
    for numbers in calls.values():
        memories = [memory for memory in (usable[number] for number in numbers) if memory]
        made = _one_call(model, [prompts[number] for number in numbers], memories)
        results.update(zip(numbers, made, strict=True))
    return [results[number] for number in range(len(prompts))]


def left_padded_mask(lengths: Sequence[int], device: torch.device) -> Tensor:
    """[samples, the longest length], true on the last columns of each row."""
    width = max(lengths)
    starts = width - torch.tensor(lengths, device=device)
    return torch.arange(width, device=device) >= starts[:, None]


def _usable(memory: Memory | None, prompt: np.ndarray, is_recurrent: bool) -> Memory | None:
    """The part of a memory that the prompt begins with. The prompt's last token always runs."""
    if memory is None:
        return None
    size = min(len(memory.tokens), len(prompt) - 1)
    common = int((memory.tokens[:size] == prompt[:size]).cumprod().sum())
    if common == len(memory.tokens):
        return memory
    if common == 0 or is_recurrent:  # a state cannot be turned back
        return None
    layers = [(keys[:, :common], values[:, :common]) for keys, values in memory.layers]
    return Memory(prompt[:common], layers)


def _one_call(model: Any, prompts: list[np.ndarray], memories: list[Memory]) -> list[Prefilled]:
    """There is a memory for every prompt, or for none."""
    device = model.device
    old_lengths = [len(memory.tokens) for memory in memories] or [0] * len(prompts)
    new_parts = [prompt[old:] for prompt, old in zip(prompts, old_lengths, strict=True)]
    is_new = left_padded_mask([len(part) for part in new_parts], device)
    ids = torch.zeros_like(is_new, dtype=torch.long)
    ids[is_new] = torch.from_numpy(np.concatenate(new_parts)).to(ids)
    mask = torch.cat([left_padded_mask(old_lengths, device), is_new], dim=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]

    cache = BatchCache(model.config, memories)
    logits = model(ids, mask, positions, cache, use_cache=True, logits_to_keep=1).logits
    return [
        Prefilled(cache.memory(row, prompt, mask[row]), logits[row, -1])
        for row, prompt in enumerate(prompts)
    ]
