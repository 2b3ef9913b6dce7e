"""Advantages. They are computed on the whole batch, before it is dealt to ranks."""

import torch
from torch import Tensor

EPSILON = 1e-6  # keeps a deviation of 0 from dividing


def group_advantages(rewards: Tensor, normalize: bool = True) -> Tensor:
    """GRPO's advantage: each reward less its group's mean.

    Args:
        rewards: [groups, size].
        normalize: Whether to divide by the group's standard deviation.

    Returns:
        [groups, size]. Exactly 0 where a group's rewards are all equal, as in a group of one.
    """
    if not rewards.is_floating_point():
        rewards = rewards.float()
    # The mean of equal numbers can be off by a rounding error, which normalising would blow up.
    differ = (rewards != rewards[:, :1]).any(1, keepdim=True)
    centred = torch.where(differ, rewards - rewards.mean(1, keepdim=True), 0)
    if not normalize or rewards.shape[1] == 1:
        return centred
    return centred / (rewards.std(1, keepdim=True) + EPSILON)


def gae(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation. Gaps in the mask, such as tool output, are stepped over.

    Args:
        rewards: [B], paid on each sample's last token under the mask.
        values: [B, S]. Entry t is for the state before token t.
        mask: [B, S] of 0 and 1.
        gamma: The discount.
        lam: How far a residual is carried back.

    Returns:
        [B, S] advantages and returns, both 0 outside the mask.
    """
    mask = mask.bool()
    advantages = torch.zeros_like(values)
    unpaid = rewards.to(values.dtype)
    next_value = torch.zeros_like(unpaid)
    next_advantage = torch.zeros_like(unpaid)
    columns = mask.any(0).nonzero()[:, 0].tolist()
    for column in reversed(columns):
        is_on = mask[:, column]
        value = values[:, column]
        advantage = unpaid + gamma * (next_value + lam * next_advantage) - value
        advantages[:, column] = torch.where(is_on, advantage, 0)
        next_advantage = torch.where(is_on, advantage, next_advantage)
        next_value = torch.where(is_on, value, next_value)
        unpaid = torch.where(is_on, 0, unpaid)
    returns = torch.where(mask, advantages + values, 0)
    return advantages, returns


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """[B, S] with mean 0 and variance 1 under a 0/1 mask, and 0 outside it."""
    mask = mask.bool()
    deviation, mean = torch.std_mean(values[mask], correction=0)
    return torch.where(mask, (values - mean) / (deviation + EPSILON), 0)
