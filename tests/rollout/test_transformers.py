import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rlpack import Actor
from rlpack.rollout.decoding import KvCache
from rlpack.rollout.engine import Job, Sampling
from rlpack.rollout.transformers import TransformersEngine, choose

JOBS = [Job(np.arange(3, 3 + length), (0, length)) for length in (2, 9, 5)]
SAMPLING = Sampling(group=3, max_new_tokens=12, stop=tuple(range(10)), temperature=0.8)


def rollout(folder, batch_size):
    made = TransformersEngine(AutoConfig.from_pretrained(folder), torch.float32, batch_size)
    assert not any(weight.any() for weight in made.weights.values())
    for bucket in Actor.from_pretrained(folder).export():
        made.receive(bucket)
    return made


@pytest.mark.parametrize(("family", "tied"), [("qwen2", True), ("qwen3_moe", False)])
def test_one_prefill_a_group_gives_each_samples_own_log_probs(folders, family, tied):
    folder, prefilled = folders(family, tie_word_embeddings=tied), []
    batched, model = rollout(folder, 64), AutoModelForCausalLM.from_pretrained(folder)
    batched.model.register_forward_pre_hook(lambda _, args: prefilled.append(tuple(args[0].shape)))
    samples = batched.generate(JOBS, SAMPLING)
    assert prefilled[0] == (3, 9) and len({len(sample.tokens) for sample in samples}) > 1
    for index, (sample, alone) in enumerate(
        zip(samples, rollout(folder, 1).generate(JOBS, SAMPLING), strict=True)
    ):
        prompt, tokens = JOBS[index // 3].prompt, sample.tokens
        logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
        expected = (logits / 0.8).log_softmax(-1)[range(len(tokens)), tokens]
        assert sample.log_probs == pytest.approx(expected.tolist(), abs=1e-4) and np.array_equal(
            tokens, alone.tokens
        )
        assert (tokens[:-1] >= 10).all() and (tokens[-1] < 10 or len(tokens) == 12)


def test_the_cache_grows_and_drops_samples_without_mixing_them():
    torch.manual_seed(0)
    cache, expected = KvCache(), torch.randn(2, 3, 2, 5, 4)
    cache.update(*expected, 0)
    cache.repeat(6)
    expected = expected.repeat_interleave(6, 1)
    for _ in range(600):
        if (going := torch.rand(expected.shape[1]) > 0.003).sum() < len(going):
            kept = cache.keep(going)
            assert sorted(kept.tolist()) == going.nonzero()[:, 0].tolist()
            expected = expected[:, kept]
        expected = torch.cat([expected, new := torch.randn_like(expected[..., :1, :])], 3)
        assert torch.equal(torch.stack(cache.update(*new, 0)), expected)
    assert 0 < expected.shape[1] < 9


def test_tokens_are_drawn_in_proportion():
    logits = torch.tensor([0.1, 0, 0.6, 0.3]).log().expand(1000, 4)
    uniform = (torch.arange(1000.0).double() + 0.5) / 1000
    assert choose(logits, uniform, 1.0)[0].bincount().tolist() == [100, 0, 600, 300]
