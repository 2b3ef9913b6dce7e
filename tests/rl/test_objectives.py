"""Each algorithm's loss and advantages, as its settings make them, against its paper's formula."""

import pytest
import torch

from rlpack.rl.advantages import group_advantages
from rlpack.rl.losses import overlong_penalty, token_weights
from rlpack.trainer import config
from rlpack.trainer.objectives import load_objective

ALGORITHMS = ["dapo", "gspo", "dr_grpo", "cispo"]
LENGTHS = [3, 7, 1, 5, 7, 2, 6, 4]
LONGEST = 9
GROUP = 4


def batch(name):
    """Log-probs, old ones, a mask and rewards. Some ratios pass each clip, and some do not."""
    generator = torch.Generator().manual_seed(0)
    mask = torch.arange(LONGEST) < torch.tensor(LENGTHS)[:, None]
    old = -3 * torch.rand(mask.shape, generator=generator)
    spread = {"gspo": 1e-3, "cispo": 1.5}.get(name, 0.4)
    log_probs = old + spread * torch.randn(mask.shape, generator=generator)
    rewards = torch.rand(2, GROUP, generator=generator)
    return log_probs.requires_grad_(), old, mask, rewards


def ours(name, log_probs, old, mask, rewards):
    algorithm = config.load([f"algorithm={name}", "algorithm.entropy_coef=0"]).algorithm
    objective, _ = load_objective(algorithm)
    advantages = group_advantages(rewards, algorithm.normalize_advantages).view(-1, 1) * mask
    weights = token_weights(mask, algorithm.aggregation, LONGEST)
    loss = 0
    clipped = []
    for row, keep in enumerate(mask):
        fields = dict(weights=weights, advantages=advantages, old_log_probs=old)
        fields = {name: values[row, keep] for name, values in fields.items()}
        terms = objective.evaluate(log_probs[row, keep], torch.zeros(LENGTHS[row]), **fields)
        loss = loss + terms.loss.sum()
        clipped += terms.metrics["clipped_share"].tolist()
    assert any(clipped) and not all(clipped)
    return loss


def paper(name, log_probs, old, mask, rewards):
    centred = rewards - rewards.mean(1, keepdim=True)
    advantages = centred if name == "dr_grpo" else centred / rewards.std(1, keepdim=True)
    gain = 0
    for row, (advantage, length) in enumerate(zip(advantages.flatten(), LENGTHS, strict=True)):
        ratios = (log_probs - old)[row, :length].exp()

        def clipped(ratio, low, high, advantage=advantage):
            return torch.minimum(
                ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage
            ).sum()

        if name == "dapo":
            gain += clipped(ratios, 0.2, 0.28) / sum(LENGTHS)
        elif name == "gspo":
            gain += clipped(ratios.prod() ** (1 / length), 3e-4, 4e-4) / len(LENGTHS)
        elif name == "dr_grpo":
            gain += clipped(ratios, 0.2, 0.2) / (len(LENGTHS) * LONGEST)
        else:
            weights = ratios.clamp(max=5).detach()
            gain += (weights * advantage * log_probs[row, :length]).sum() / sum(LENGTHS)
    return -gain


def assert_same_loss(name, reference):
    inputs = batch(name)
    losses = ours(name, *inputs), reference(name, *inputs)
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, inputs[0]) for loss in losses))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_it_is_the_papers_loss(name):
    assert_same_loss(name, paper)


def test_the_overlong_penalty_is_dapos():
    lengths = torch.tensor([1, 16384, 16385, 18432, 20480])
    assert overlong_penalty(lengths, 20480, 4096).tolist() == [0, 0, -1 / 4096, -0.5, -1]
