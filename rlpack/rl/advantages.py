"""Advantages. They are computed on the whole batch, before it is split over ranks."""

import torch
from torch import Tensor


def group_advantages(rewards: Tensor, normalize: bool = True) -> Tensor:
    """GRPO: [groups, size] rewards less their group's mean. Exactly 0 where a group's rewards are all equal."""
    centred = (rewards - rewards.mean(1, keepdim=True)) * (rewards != rewards[:, :1]).any(
        1, keepdim=True
    )
    return centred / (rewards.std(1, keepdim=True) + 1e-6) if normalize else centred


def gae(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """[B, S] advantages and returns, for [B] rewards paid on the last token of the boolean mask.

    values[t] is for the state before token t. Gaps in the mask, such as tool output, are stepped over.
    """
    advantages, running, unpaid = torch.zeros_like(values), torch.zeros_like(rewards), rewards
    following = torch.zeros_like(rewards)
    for t in reversed(mask.any(0).nonzero()[:, 0].tolist()):
        on = mask[:, t]
        running = torch.where(
            on, unpaid + gamma * (following + lam * running) - values[:, t], running
        )
        following, unpaid = torch.where(on, values[:, t], following), unpaid * ~on
        advantages[:, t] = running * on
    return advantages, advantages + values * mask


def whiten(x: Tensor, mask: Tensor) -> Tensor:
    """Mean 0 and variance 1 over the boolean mask, 0 outside it."""
    deviation, mean = torch.std_mean(x[mask], correction=0)
    return torch.where(mask, (x - mean) / (deviation + 1e-6), 0)
