"""GSPO (Zheng et al., 2025) as an objective of your own, with one ratio for a whole response.

rlpack train algorithm=grpo algorithm.objective=examples/gspo.py:Gspo \
  algorithm.aggregation=sequence_mean
"""

from dataclasses import dataclass

import torch

import rlpack


@dataclass(frozen=True)
class Gspo(rlpack.SampleObjective):
    clip_low: float = 3e-4
    clip_high: float = 4e-4

    fields = ("weights", "advantages", "old_log_probs")
    needs_every_sample = False

    def evaluate(self, log_probs, entropy, *, weights, advantages, old_log_probs):
        # The geometric mean of the tokens' ratios.
        ratio = (log_probs - old_log_probs).mean().exp()
        clipped_ratio = ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        advantage = advantages.mean()
        gain = torch.minimum(ratio * advantage, clipped_ratio * advantage)
        return rlpack.Terms(-weights.sum() * gain, {"sample_ratio": ratio})
