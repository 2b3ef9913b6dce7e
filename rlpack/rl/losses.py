"""Per-token losses. Each token carries its weight in the whole mini-batch, so any split adds up to the same loss."""

from dataclasses import dataclass

import torch
from torch import Tensor

AGGREGATIONS = ("token_mean", "sequence_mean")


def token_weights(mask: Tensor, aggregation: str) -> Tensor:
    """[B, S] weights that add up to 1 over the mask."""
    if aggregation not in AGGREGATIONS:
        raise ValueError(
            f"unknown aggregation {aggregation!r}; choose from {', '.join(AGGREGATIONS)}"
        )
    if aggregation == "token_mean":
        return mask / mask.sum().clamp(min=1)
    return mask / (mask.sum(1, keepdim=True) * mask.any(1).sum()).clamp(min=1)


def kl_estimate(log_probs: Tensor, reference: Tensor) -> Tensor:
    """r - 1 - log r with r = reference / policy: unbiased, and never negative."""
    log_ratio = (reference - log_probs).clamp(max=20)
    return log_ratio.expm1() - log_ratio


@dataclass(frozen=True, kw_only=True)
class PolicyLoss:
    """PPO's clipped objective, which GRPO shares."""

    clip: float = 0.2
    kl_coef: float = 0.0
    entropy_coef: float = 0.0
    importance_cap: float = 2.0

    @property
    def needs_every_sample(self) -> bool:
        """Whether a token with no advantage still has a gradient."""
        return bool(self.kl_coef or self.entropy_coef)

    def __call__(
        self,
        log_probs: Tensor,
        entropy: Tensor,
        *,
        weights: Tensor,
        advantages: Tensor,
        old_log_probs: Tensor | None = None,
        reference_log_probs: Tensor | None = None,
        rollout_log_probs: Tensor | None = None,
    ) -> Tensor:
        """Without old log-probs the step is on-policy. Rollout log-probs turn truncated importance sampling on."""
        old = log_probs.detach() if old_log_probs is None else old_log_probs
        ratio = (log_probs - old).clamp(max=20).exp()
        loss = -torch.minimum(
            ratio * advantages, ratio.clamp(1 - self.clip, 1 + self.clip) * advantages
        )
        if rollout_log_probs is not None:
            loss = loss * (old - rollout_log_probs).exp().clamp(max=self.importance_cap)
        if self.kl_coef:
            if reference_log_probs is None:
                raise ValueError(f"kl_coef={self.kl_coef} needs reference_log_probs")
            loss = loss + self.kl_coef * kl_estimate(log_probs, reference_log_probs)
        return weights * (loss - self.entropy_coef * entropy)


@dataclass(frozen=True, kw_only=True)
class ValueLoss:
    """Squared error, which gains nothing from moving further than `clip` from the old value."""

    clip: float = 0.5

    def __call__(
        self, values: Tensor, *, weights: Tensor, returns: Tensor, old_values: Tensor
    ) -> Tensor:
        clipped = values.clamp(old_values - self.clip, old_values + self.clip)
        return (
            weights * torch.maximum((values - returns).square(), (clipped - returns).square()) / 2
        )
