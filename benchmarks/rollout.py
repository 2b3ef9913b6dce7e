"""The rollout beside transformers' `generate` on SmolLM2-135M, and rewards that wait."""

import argparse
import asyncio
import time
from functools import partial

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.measure import header, row, seconds
from benchmarks.workloads import SMOL
from rlpack.actor.parallel import current_device
from rlpack.data.examples import Example
from rlpack.data.rewards import Response, Reward
from rlpack.data.rows import Row
from rlpack.rollout.engine import EngineSpec, Job, Sampling
from rlpack.rollout.transformers import TransformersEngine

GROUP = 4
PADDING = 0
REWARDS = 256
# prompts, their mean length, turns, tokens in a turn, the mean length of a tool's answer
CASES = {
    "8 prompts of 20, responses of 16": (8, 20, 1, 16, 0),
    "8 prompts of 90, responses of 256": (8, 90, 1, 256, 0),
    "2 prompts of 350, 10 turns of 22, answers of 50": (2, 350, 10, 22, 50),
}


def about(length, rng):
    return rng.integers(3, 40000, rng.integers(length // 2, length * 3 // 2 + 1))


def ours(engine, prompts, answers, tokens):
    sampling = Sampling(max_new_tokens=tokens, stop=(-1,), temperature=1.0)
    for turn_answers in answers:
        jobs = [Job(prompt, (n,), n // GROUP, n) for n, prompt in enumerate(prompts)]
        parts = zip(prompts, engine.generate(jobs, sampling), turn_answers, strict=True)
        prompts = [np.concatenate([old, sample.tokens, new]) for old, sample, new in parts]
    engine.rest()


def left_padded(rows, device):
    tensors = [torch.tensor(tokens) for tokens in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, True, PADDING, "left").to(device)


def stock(model, prompts, answers, tokens, keeps_cache):
    """With its cache kept, each turn's padding stays in the middle, under the mask."""
    options = dict(do_sample=True, top_k=0, eos_token_id=None, pad_token_id=PADDING)
    options |= dict(max_new_tokens=tokens, suppress_tokens=[PADDING], return_dict_in_generate=True)
    ids = left_padded(prompts, model.device)
    cache = {}
    for turn_answers in answers:
        output = model.generate(ids, attention_mask=(ids != PADDING).long(), **options, **cache)
        ids = torch.cat([output.sequences, left_padded(turn_answers, model.device)], dim=1)
        if keeps_cache:
            cache = {"past_key_values": output.past_key_values}
        else:
            ids = left_padded([line[line != PADDING].tolist() for line in ids], model.device)


def compare_rollouts(cases, repeats):
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).to(current_device())
    engine = TransformersEngine(EngineSpec(config=model.config, dtype=torch.float32, batch_size=32))
    engine.load([model.state_dict()])
    rng = np.random.default_rng()
    header(f"In groups of {GROUP}", "rlpack", "Over generate", "Over generate with its cache kept")
    for name in cases:
        count, length, turns, tokens, answer = CASES[name]
        distinct = [about(length, rng) for _ in range(count)]
        prompts = [prompt for prompt in distinct for _ in range(GROUP)]
        answers = [[about(answer, rng) for _ in prompts] for _ in range(turns)]
        calls = [partial(ours, engine, prompts, answers, tokens)]
        for keeps_cache in (False, True)[:turns]:
            calls.append(partial(stock, model, prompts, answers, tokens, keeps_cache))
        own, *others = seconds(*calls, repeats=repeats)
        row(name, f"{own:.1f} s", *(f"{other / own:.1f}x" for other in others))


def sleeping(prompt, response, answer):
    time.sleep(1)
    return 1


async def awaiting(prompt, response, answer):
    await asyncio.sleep(1)
    return 1


def time_rewards():
    header(f"{REWARDS} rewards that wait a second", "Time")
    responses = [Response(Example("", None, Row({}, "")), "")] * REWARDS
    for function in sleeping, awaiting:
        (elapsed,) = seconds(partial(Reward(function).of_all, responses), repeats=1)
        row(function.__name__, f"{elapsed:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", type=int, default=range(len(CASES)))
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    compare_rollouts([list(CASES)[case] for case in options.cases], options.repeats)
    time_rewards()
