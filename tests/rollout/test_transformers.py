import dataclasses

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rlpack import Actor
from rlpack.rollout.choosing import choose
from rlpack.rollout.decoding import BatchCache
from rlpack.rollout.engine import EngineSpec, Job, Sampling
from rlpack.rollout.transformers import TransformersEngine

JOBS = [
    Job(np.arange(3, 3 + length), (length, member), group=length)
    for length in (2, 9, 5)
    for member in range(3)
]
SAMPLING = Sampling(max_new_tokens=12, stop=tuple(range(10)), temperature=0.8)
FAMILIES = [("qwen2", True), ("qwen3_moe", False), ("qwen3_5", False), ("deepseek_v3", False)]


def rollout(folder, batch_size=64):
    config = AutoConfig.from_pretrained(folder)
    spec = EngineSpec(config=config, dtype=torch.float32, batch_size=batch_size, description=folder)
    made = TransformersEngine(spec)
    assert not any(weight.any() for weight in made.weights.values())
    made.load(Actor.from_pretrained(folder).export())
    return made


def tokens_run(engine):
    """A list that gains the real tokens of each call of the model."""
    counts = []

    def count(model, args):
        ids, mask, *_ = args
        counts.append(int(mask[:, -ids.shape[1] :].sum()))

    engine.model.register_forward_pre_hook(count)
    return counts


def assert_are_the_models_log_probs(model, job, sample):
    logits = model(torch.tensor([[*job.prompt, *sample.tokens]])).logits[
        0, len(job.prompt) - 1 : -1
    ]
    expected = (logits / 0.8).log_softmax(-1)[range(len(sample.tokens)), sample.tokens]
    assert sample.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(("family", "tied"), FAMILIES)
def test_one_prefill_a_group_gives_each_samples_own_log_probs(folders, family, tied):
    folder = folders(family, tie_word_embeddings=tied)
    model = AutoModelForCausalLM.from_pretrained(folder)
    engine = rollout(folder)
    counts = tokens_run(engine)
    samples = engine.generate(JOBS, SAMPLING)
    assert counts[0] == 2 + 9 + 5
    assert len({len(sample.tokens) for sample in samples}) > 1
    for job, sample in zip(JOBS, samples, strict=True):
        assert_are_the_models_log_probs(model, job, sample)
        assert np.array_equal(sample.tokens, engine.generate([job], SAMPLING)[0].tokens)
        assert (sample.tokens[:-1] >= 10).all()
        assert sample.is_truncated == (sample.tokens[-1] >= 10)


@pytest.mark.parametrize("rewrites", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "deepseek_v3"])
def test_an_episode_runs_no_token_twice(folders, family, rewrites):
    model = AutoModelForCausalLM.from_pretrained(folders(family))
    engine = rollout(folders(family), batch_size=6)
    counts = tokens_run(engine)
    rng = np.random.default_rng(0)
    jobs = [job._replace(episode=number) for number, job in enumerate(JOBS)]
    seen = set()
    for turn in range(4):
        later = []
        for job, sample in zip(jobs, engine.generate(jobs, SAMPLING), strict=True):
            assert_are_the_models_log_probs(model, job, sample)
            sequence = [*job.prompt, *sample.tokens]
            for end in range(1, len(sequence)):
                is_opening = end <= len(JOBS[job.episode].prompt)
                seen.add(
                    ("opening", job.group, end) if is_opening else (job.episode, *sequence[:end])
                )
            kept = sequence[: len(job.prompt) + 1] if rewrites else sequence
            prompt = np.array([*kept, *rng.integers(10, 99, rng.integers(1, 40))])
            later.append(job._replace(prompt=prompt, seed=(*job.seed, turn)))
        jobs = later[:-1]  # one episode ends
    if not (rewrites and family == "qwen3_5_text"):  # whose state cannot be turned back
        assert sum(counts) == len(seen)


def test_a_stop_string_ends_a_response_across_tokens(chat_model):
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    engine = rollout(chat_model)
    endless = Sampling(max_new_tokens=12, stop=(-1,), temperature=1.0)
    whole = engine.generate(JOBS[:1], endless)[0].tokens
    string = tokenizer.decode(whole[5:8])[1:-1]
    (sample,) = engine.generate(JOBS[:1], dataclasses.replace(endless, stop_strings=(string,)))
    assert np.array_equal(sample.tokens, whole[:8])
    assert not sample.is_truncated


def test_the_cache_grows_and_drops_samples_without_mixing_them():
    torch.manual_seed(0)
    cache = BatchCache(AutoConfig.for_model("llama", num_hidden_layers=1))
    expected = torch.randn(2, 18, 2, 5, 4)
    cache.update(*expected, 0)
    for _ in range(600):
        goes_on = torch.rand(expected.shape[1]) > 0.003
        if not goes_on.all():
            kept = cache.keep(goes_on)
            assert sorted(kept.tolist()) == goes_on.nonzero()[:, 0].tolist()
            expected = expected[:, kept]
        new = torch.randn_like(expected[..., :1, :])
        expected = torch.cat([expected, new], 3)
        assert torch.equal(torch.stack(cache.update(*new, 0)), expected)
    assert 0 < expected.shape[1] < 9


@pytest.mark.parametrize(
    ("limits", "counts"),
    [
        ({}, [90, 0, 540, 270]),
        (dict(top_k=2), [0, 0, 600, 300]),
        (dict(top_p=0.7), [0, 0, 600, 300]),
        (dict(top_k=3, top_p=0.5), [0, 0, 900, 0]),
        (dict(top_k=99), [90, 0, 540, 270]),
    ],
)
def test_tokens_are_drawn_in_proportion_to_their_log_probs(limits, counts):
    logits = torch.tensor([0.1, 0, 0.6, 0.3]).log().expand(900, 4)
    uniform = (torch.arange(900.0).double() + 0.5) / 900
    sampling = Sampling(max_new_tokens=1, stop=(), temperature=1.0, **limits)
    tokens, log_probs = choose(logits, uniform, sampling)
    assert tokens.bincount(minlength=4).tolist() == counts
    torch.testing.assert_close(log_probs.exp(), torch.tensor(counts)[tokens] / 900)
