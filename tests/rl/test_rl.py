import math

import pytest
import torch

from rlpack.rl.advantages import gae, group_advantages, whiten
from rlpack.rl.losses import PolicyLoss, ValueLoss, token_weights


def test_means_are_over_the_whole_mini_batch():
    losses, mask = (
        torch.tensor([[4.0, 9, 9], [0, 0, 0], [9, 9, 9]]),
        torch.tensor([[1, 0, 0], [1, 1, 1], [0, 0, 0]]),
    )
    for aggregation, expected in ("token_mean", 1), ("sequence_mean", 2):
        assert sum(row.sum() for row in losses * token_weights(mask, aggregation)) == expected


def test_advantages_of_different_ranks_are_whitened_together():
    whitened = whiten(
        torch.tensor([[1.0, 3, 99], [11, 13, 99]]), torch.tensor([[True, True, False]] * 2)
    )
    torch.testing.assert_close(whitened, torch.tensor([[-6.0, -4, 0], [4, 6, 0]]) / math.sqrt(26))


def test_equal_rewards_have_exactly_no_advantage():
    advantages = group_advantages(torch.tensor([[0.1] * 7, [0.7] * 7, [0, 0, 0, 1, 2, 2, 2]]))
    assert not advantages[:2].any() and advantages[2].tolist() == pytest.approx(
        [-1, -1, -1, 0, 1, 1, 1], abs=1e-5
    )


@pytest.mark.parametrize("seed", range(5))
def test_gae_is_the_discounted_sum_of_residuals(seed):
    torch.manual_seed(seed)
    rewards, values, mask = torch.randn(4), torch.randn(4, 9), torch.rand(4, 9) < 0.6
    advantages, returns = gae(rewards, values, mask, 0.9, 0.8)
    for row in range(4):
        v = values[row, mask[row]].tolist()
        residuals = [
            (0.9 * v[t + 1] if t + 1 < len(v) else float(rewards[row])) - v[t]
            for t in range(len(v))
        ]
        expected = [sum(r * 0.72**k for k, r in enumerate(residuals[t:])) for t in range(len(v))]
        assert advantages[row, mask[row]].tolist() == pytest.approx(expected, abs=1e-5)
    assert torch.allclose(returns, (advantages + values) * mask) and not advantages[~mask].any()


def slopes(loss, ratios, advantages, **fields):
    log_probs = torch.tensor(ratios).log().requires_grad_()
    loss(
        log_probs,
        torch.zeros(len(ratios)),
        weights=1,
        advantages=torch.tensor(advantages),
        **fields,
    ).sum().backward()
    return log_probs.grad.tolist()


def test_the_policy_loss_clips_only_gains():
    actual = slopes(
        PolicyLoss(), [1.5, 1.5, 0.5, 0.5], [1.0, -1, 1, -1], old_log_probs=torch.zeros(4)
    )
    assert actual == pytest.approx([0, 1.5, -0.5, 0])


def test_importance_weights_are_truncated_and_kl_pulls_back():
    sampled = torch.tensor([0.4, 0.05]).log()
    assert slopes(PolicyLoss(), [0.5, 0.5], [1.0, 1], rollout_log_probs=sampled) == pytest.approx(
        [-1.25, -2]
    )
    assert slopes(
        PolicyLoss(kl_coef=1), [0.5, 0.5], [0.0, 0], reference_log_probs=sampled
    ) == pytest.approx([0.2, 0.9])


def test_a_value_gains_nothing_beyond_the_clip():
    losses = ValueLoss(clip=0.5)(
        torch.tensor([2.0, 0.25]),
        weights=1,
        returns=torch.full((2,), 2.0),
        old_values=torch.zeros(2),
    )
    assert losses.tolist() == [1.5**2 / 2, 1.75**2 / 2]


def test_a_group_of_one_has_no_advantage_and_whole_number_rewards_work():
    assert group_advantages(torch.tensor([[0.3], [1.0]])).tolist() == [[0], [0]]
    assert group_advantages(torch.tensor([[0, 1]]), normalize=False).tolist() == [[-0.5, 0.5]]


def test_nothing_outside_a_mask_of_any_dtype_comes_through():
    mask = torch.tensor([[1, 0, 1]])
    values = torch.tensor([[0.5, torch.nan, 0.25]])
    advantages, returns = gae(torch.ones(1), values, mask, 1.0, 1.0)
    assert advantages.tolist() == [[0.5, 0, 0.75]] and returns.tolist() == [[1, 0, 1]]
    assert whiten(values, mask)[0].tolist() == pytest.approx([1, 0, -1], abs=1e-4)
    assert token_weights(torch.ones(1, 1001).bfloat16(), "token_mean").sum() == pytest.approx(1)


def test_a_value_of_weight_0_counts_for_nothing():
    values = torch.zeros(2, requires_grad=True)
    poisoned = torch.tensor([1.0, torch.nan])
    weights = torch.tensor([1.0, 0.0])
    ValueLoss(clip=5)(
        values, weights=weights, returns=poisoned, old_values=poisoned
    ).sum().backward()
    assert values.grad.tolist() == [-1, 0]
