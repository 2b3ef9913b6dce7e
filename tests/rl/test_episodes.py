import numpy as np
import pytest
import torch

from rlpack.rl.episodes import Episodes


@pytest.mark.parametrize("seed", range(5))
def test_tokens_and_fields_stay_with_their_episode(seed):
    generator = np.random.default_rng(seed)
    prompts = [generator.integers(100, size=generator.integers(1, 9)) for _ in range(7)]
    responses = [generator.integers(100, size=generator.integers(0, 9)) for _ in range(7)]
    parts = [part for pair in zip(prompts, responses, strict=True) for part in pair]
    sizes = np.array([len(part) for part in parts])
    episodes = Episodes(
        tokens=np.concatenate(parts),
        lengths=sizes.reshape(-1, 2).sum(1),
        trained=torch.from_numpy(np.tile([False, True], 7).repeat(sizes)),
        owners=np.arange(7),
        groups=np.arange(7),
    )
    echo = episodes.scatter(torch.from_numpy(np.concatenate(responses)))
    order = generator.permutation(7)[:4]
    chosen = episodes.with_fields(echo=echo).select(order)

    expected = [token for i in order for token in (*prompts[i], *responses[i])]
    assert chosen.tokens.tolist() == expected
    assert chosen.groups.tolist() == chosen.owners.tolist() == order.tolist()
    for row, mask, index in zip(chosen.padded("echo"), chosen.mask, order, strict=True):
        assert row[mask].tolist() == responses[index].tolist()
    assert torch.equal(chosen.unpadded(chosen.padded("echo")), chosen.fields["echo"])
