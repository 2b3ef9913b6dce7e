"""Each algorithm against verl's own functions for it."""

import numpy as np
import pytest

from tests.rl.test_objectives import GROUP, LONGEST, assert_same_loss

pytestmark = pytest.mark.frameworks

# verl's loss, its aggregation, and the clip below and above
RECIPES = {
    "dapo": ("vanilla", "token-mean", 0.2, 0.28),
    "gspo": ("gspo", "seq-mean-token-mean", 3e-4, 4e-4),
    "dr_grpo": ("vanilla", "seq-mean-token-sum-norm", 0.2, 0.2),
    "cispo": ("cispo", "token-mean", 1.0, 4.0),
}


def verls(name, log_probs, old, mask, rewards):
    from verl.trainer.ppo import core_algos
    from verl.workers.config import ActorConfig

    loss_name, aggregation, low, high = RECIPES[name]
    on_one_token = rewards.view(-1, 1) * (mask.cumsum(1) == 1) * mask
    groups = np.arange(len(mask)) // GROUP
    advantages, _ = core_algos.compute_grpo_outcome_advantage(
        on_one_token, mask.float(), groups, norm_adv_by_std_in_grpo=name != "dr_grpo"
    )
    # None of the papers has verl's second clip.
    clips = dict(clip_ratio_low=low, clip_ratio_high=high, clip_ratio_c=1e9)
    settings = ActorConfig(strategy="fsdp", rollout_n=GROUP, use_dynamic_bsz=True, **clips)
    assert mask.shape[1] == LONGEST  # which verl divides by
    loss_function = core_algos.get_policy_loss_fn(loss_name)
    return loss_function(old, log_probs, advantages, mask.float(), aggregation, settings)[0]


@pytest.mark.parametrize("name", RECIPES)
def test_it_is_verls_loss(name):
    assert_same_loss(name, verls)
