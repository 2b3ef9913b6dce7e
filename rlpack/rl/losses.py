"""The built-in objectives.

Each token carries its weight in the whole mini-batch, so any split adds up to the same loss. A
token of weight 0 counts for nothing, whatever its other fields hold.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlpack.errors import InputError
from rlpack.ops.objective import Objective, Terms, TokenObjective

AGGREGATIONS = ("token_mean", "sequence_mean", "constant")
MAX_LOG_RATIO = 20.0  # far past any clip, and far from overflow


def token_weights(mask: Tensor, aggregation: str, longest: int | None = None) -> Tensor:
    """[B, S] weights under a 0/1 mask.

    Args:
        mask: [B, S].
        aggregation: `token_mean` weighs all tokens alike, `sequence_mean` all samples. Both add up
            to 1. `constant` is Dr. GRPO's: each token weighs 1 / (samples * longest).
        longest: For `constant`, the most tokens that a response may have. By default S.

    Raises:
        InputError: The aggregation is unknown.
    """
    if aggregation not in AGGREGATIONS:
        raise InputError(
            f"unknown aggregation {aggregation!r}; choose from {', '.join(AGGREGATIONS)}"
        )
    mask = mask.bool()  # a half-precision mask would count wrongly past 256
    if aggregation == "token_mean":
        return mask / mask.sum().clamp(min=1)
    samples = mask.any(1).sum()
    if aggregation == "constant":
        return mask / (samples * (longest or mask.shape[1])).clamp(min=1)
    return mask / (mask.sum(1, keepdim=True) * samples).clamp(min=1)


def kl_estimate(log_probs: Tensor, reference: Tensor) -> Tensor:
    """r - 1 - log r for each token, with r = reference / policy: unbiased, and never negative."""
    log_ratio = (reference - log_probs).clamp(max=MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def where_weighted(weights: Tensor | float, values: Tensor) -> Tensor:
    """`values`, with 0 where the weight is 0. Multiplying would let NaN and infinity through."""
    return torch.where(torch.as_tensor(weights, device=values.device) != 0, values, 0)


@dataclass(frozen=True, kw_only=True)
class PolicyLoss(TokenObjective):
    """PPO's clipped objective, which GRPO shares."""

    clip: float = 0.2
    """How far the probability ratio may fall below 1, and by default rise above it."""
    clip_high: float | None = None
    """How far it may rise."""
    kl_coef: float = 0.0
    """A penalty towards the reference."""
    entropy_coef: float = 0.0
    """A bonus."""
    importance_sampling: bool = False
    """Whether a run passes the rollout's log-probs, to correct for its gap to the actor."""
    importance_cap: float = 2.0
    """Where that correction is truncated."""

    @property
    def fields(self) -> tuple[str, ...]:
        names = ["weights", "advantages", "old_log_probs"]
        if self.kl_coef:
            names.append("reference_log_probs")
        if self.importance_sampling:
            names.append("rollout_log_probs")
        return tuple(names)

    @property
    def needs_every_sample(self) -> bool:
        return bool(self.kl_coef or self.entropy_coef)

    def evaluate(
        self,
        log_probs: Tensor,
        entropy: Tensor,
        *,
        weights: Tensor,
        advantages: Tensor,
        old_log_probs: Tensor | None = None,
        reference_log_probs: Tensor | None = None,
        rollout_log_probs: Tensor | None = None,
    ) -> Terms:
        """Each token's loss, and as `clipped_share` whether the clip took its gradient.

        Args:
            log_probs: [n], like all the others.
            entropy: Of the distribution that each token was drawn from.
            weights: From `token_weights`.
            advantages: Of each token.
            old_log_probs: From before the step's first update. Without them it is on-policy.
            reference_log_probs: For the KL penalty.
            rollout_log_probs: They turn truncated importance sampling on.

        Raises:
            InputError: There is a KL penalty and no reference.
        """
        log_probs = where_weighted(weights, log_probs)
        advantages = where_weighted(weights, advantages)
        if old_log_probs is None:
            old_log_probs = log_probs.detach()
        old_log_probs = where_weighted(weights, old_log_probs)

        loss, is_clipped = self._surrogate(log_probs, old_log_probs, advantages)

        if rollout_log_probs is not None:
            log_gap = old_log_probs - where_weighted(weights, rollout_log_probs)
            loss = loss * log_gap.exp().clamp(max=self.importance_cap)
        if self.kl_coef:
            if reference_log_probs is None:
                raise InputError(f"kl_coef={self.kl_coef} needs reference_log_probs")
            reference_log_probs = where_weighted(weights, reference_log_probs)
            loss = loss + self.kl_coef * kl_estimate(log_probs, reference_log_probs)
        loss = loss - self.entropy_coef * where_weighted(weights, entropy)
        return Terms(weights * loss, {"clipped_share": is_clipped})

    def _surrogate(
        self, log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each token's loss, and whether it was clipped."""
        ratio = self._ratio(log_probs - old_log_probs)
        gain = ratio * advantages
        clipped_gain = self._clipped(ratio) * advantages
        return -torch.minimum(gain, clipped_gain), clipped_gain < gain

    def _ratio(self, log_ratio: Tensor) -> Tensor:
        return log_ratio.clamp(max=MAX_LOG_RATIO).exp()

    def _clipped(self, ratio: Tensor) -> Tensor:
        above = self.clip if self.clip_high is None else self.clip_high
        return ratio.clamp(1 - self.clip, 1 + above)


@dataclass(frozen=True, kw_only=True)
class GspoLoss(PolicyLoss):
    """GSPO (Zheng et al., 2025): one ratio for a whole sample, the geometric mean of its tokens'.

    It is an objective over whole samples, and takes weights from `sequence_mean`.
    """

    whole_samples = True

    def evaluate(self, *outputs: Any, **fields: Any) -> Terms:
        """One sample's loss, from the arguments of `PolicyLoss.evaluate` for its tokens."""
        terms = super().evaluate(*outputs, **fields)
        return Terms(terms.loss.sum(), terms.metrics)

    def _ratio(self, log_ratio: Tensor) -> Tensor:
        # The sample's value, with each token's own gradient: the paper's GSPO-token. With one
        # advantage for all tokens, it has the same gradient as the plain form.
        return super()._ratio(log_ratio.detach().mean() + (log_ratio - log_ratio.detach()))


@dataclass(frozen=True, kw_only=True)
class CispoLoss(PolicyLoss):
    """CISPO (MiniMax, 2025): the clipped ratio only weighs a token, so each keeps a gradient."""

    def _surrogate(
        self, log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor
    ) -> tuple[Tensor, Tensor]:
        ratio = self._ratio(log_probs.detach() - old_log_probs)
        weight = self._clipped(ratio)
        return -weight * advantages * log_probs, weight != ratio


def overlong_penalty(lengths: Tensor, longest: int, buffer: int) -> Tensor:
    """DAPO's soft penalty: 0 until the last `buffer` tokens, then falling to -1 at `longest`."""
    if buffer == 0:
        return torch.zeros(len(lengths))
    return ((longest - buffer - lengths) / buffer).clamp(-1, 0)


@dataclass(frozen=True, kw_only=True)
class ValueLoss(TokenObjective):
    """A critic's squared error, which gains nothing from moving far from the old value."""

    clip: float = 0.5
    """How far a value may move in a step."""

    @property
    def fields(self) -> tuple[str, ...]:
        return ("weights", "returns", "old_values")

    def evaluate(
        self, values: Tensor, *, weights: Tensor, returns: Tensor, old_values: Tensor
    ) -> Terms:
        """Each token's loss. All arguments are [n]."""
        values = where_weighted(weights, values)
        returns = where_weighted(weights, returns)
        old_values = where_weighted(weights, old_values)
        clipped = values.clamp(old_values - self.clip, old_values + self.clip)
        error = torch.maximum((values - returns).square(), (clipped - returns).square())
        return Terms(weights * error / 2)


class OnPolicy(Objective):
    """An objective in a step's only update, where the old log-probs are the update's own."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.whole_samples = objective.whole_samples

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(name for name in self.objective.fields if name != "old_log_probs")

    @property
    def needs_every_sample(self) -> bool:
        return self.objective.needs_every_sample

    def evaluate(self, log_probs: Tensor, entropy: Tensor, **fields: Any) -> Terms:
        fields["old_log_probs"] = log_probs.detach()
        return self.objective.terms(log_probs, entropy, **fields)
