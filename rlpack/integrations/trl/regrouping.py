"""Bring the completions of a prompt, which TRL has shuffled, into one micro-batch again."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import pad, permute_sequence_dict

from rlpack.packing.cost import ALWAYS_SHARE
from rlpack.packing.planner import prefix_tree


def by_prompt(micro_batches: list[dict[str, Any]], in_a_step: int) -> list[dict[str, Any]]:
    """The same samples, sorted by their tokens within each optimizer step.

    Args:
        micro_batches: TRL's, all of one size.
        in_a_step: How many consecutive ones train in one optimizer step.
    """
    batch = joined(micro_batches)
    order = torch.from_numpy(prefix_tree(*model_input(batch), cost=ALWAYS_SHARE).order)
    places_by_step = order.argsort().view(len(micro_batches) // in_a_step, -1)
    samples = order[places_by_step.sort().values].view(len(micro_batches), -1)
    return [permute_sequence_dict(batch, members) for members in samples]


def joined(micro_batches: list[dict[str, Any]]) -> dict[str, Any]:
    """One batch of all their samples."""
    return {name: _joined([each[name] for each in micro_batches]) for name in micro_batches[0]}


def model_input(batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The padded ids and their mask."""
    ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)
    mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1)
    return ids, mask


def _joined(parts: list[Any]) -> Any:
    """One entry of all micro-batches. TRL has cut each of those to its own longest completion."""
    first = parts[0]
    if isinstance(first, list):
        return list(chain.from_iterable(parts))
    if not isinstance(first, Tensor) or first.dim() == 0:  # the same for all
        return first
    if first.dim() == 1:
        return torch.cat(parts)
    return pad(list(chain.from_iterable(parts)), padding_value=0)
