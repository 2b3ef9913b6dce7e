"""What rlpack assumes of verl's losses: that they add up over samples, and what may be skipped."""

from functools import partial

import numpy as np
import pytest
import torch

from rlpack.packing.ragged import Ragged
from tests import ranks
from tests.integrations.test_verl_engines import ACTOR, SAMPLES, share

pytestmark = pytest.mark.frameworks

AGGREGATIONS = (
    "token-mean",
    "seq-mean-token-sum",
    "seq-mean-token-mean",
    "seq-mean-token-sum-norm",
)


def slopes_under_each_loss():
    """For each setting: rlpack's claims, and the slopes of one batch and of single samples."""
    from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY
    from verl.utils.config import omega_conf_to_dataclass
    from verl.utils.tensordict_utils import assign_non_tensor
    from verl.workers.utils.losses import ppo_loss

    from rlpack.integrations.verl import losses
    from tests.verl_on_cpu import workers

    samples = share(0)
    data = workers.rollouts(samples)
    torch.manual_seed(0)
    for name in "old_log_probs", "rollout_is_weights":
        data[name] = workers.jagged(torch.rand(len(row)) for row in data["responses"].unbind())
    assign_non_tensor(data, dp_size=2, batch_num_tokens=300, global_batch_size=2 * SAMPLES)
    ragged = Ragged.of(data["input_ids"], None)
    outputs = torch.rand(1, ragged.starts[-1], requires_grad=True)
    idle = torch.tensor([sample.advantage == 0 for sample in samples])
    idle = idle.repeat_interleave(torch.from_numpy(ragged.lengths))

    config = workers.settings(*workers.overrides("unused", "fsdp"), f"{ACTOR}.use_dynamic_bsz=True")
    actor = config.actor_rollout_ref.actor
    actor.policy_loss.dro_beta = 0.5
    found = {}
    for mode in set(POLICY_LOSS_REGISTRY) - {"bypass_mode"}:
        for aggregation in AGGREGATIONS:
            for factor in None, 7:
                actor.policy_loss.loss_mode = mode
                actor.loss_agg_mode = aggregation
                actor.loss_scale_factor = factor
                function = partial(ppo_loss, config=omega_conf_to_dataclass(actor))
                loss = losses.VerlLoss(function, data, ragged, ["log_probs"], None)
                whole, single = (
                    torch.autograd.grad(loss.of_batches(batches, outputs)[0].sum(), outputs)[0][0]
                    for batches in (np.arange(SAMPLES)[None], np.arange(SAMPLES)[:, None])
                )
                found[mode, aggregation, factor] = {
                    "claims a sum": losses.why_batched(function) is None,
                    "is a sum": torch.allclose(whole, single, rtol=1e-5, atol=1e-9),
                    "claims to skip": losses.needs_only_advantages(actor),
                    "may skip": bool(whole[~idle].any() and not whole[idle].any()),
                }
    return found


def test_rlpack_assumes_only_what_holds_of_each_policy_loss():
    (found,) = ranks.run(1, slopes_under_each_loss)
    for setting, facts in found.items():
        assert facts["is a sum"] or not facts["claims a sum"], setting
        assert facts["may skip"] or not facts["claims to skip"], setting
    assert all(found["vanilla", "token-mean", None].values())
    assert not found["geo_mean", "token-mean", None]["is a sum"]
    assert not found["vanilla", "seq-mean-token-sum-norm", None]["is a sum"]
    assert not found["dro", "token-mean", None]["may skip"]
