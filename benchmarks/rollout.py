"""The rollout beside transformers' `generate`, on SmolLM2-135M with 8 prompts by 4."""

import argparse

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.measure import header, row, seconds
from benchmarks.workloads import SMOL
from rlpack.actor.parallel import current_device
from rlpack.rollout.engine import Job, Sampling
from rlpack.rollout.transformers import TransformersEngine


def compare(model, rollout, length, tokens):
    rng = np.random.default_rng()
    jobs = [
        Job(rng.integers(3, 40000, rng.integers(length // 2, length * 3 // 2)), (i,))
        for i in range(8)
    ]
    ids = torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(job.prompt) for job in jobs], True, 0, "left"
    ).to(model.device)
    options = dict(
        do_sample=True, top_k=0, num_return_sequences=4, eos_token_id=None, pad_token_id=0
    )
    theirs, ours = seconds(
        lambda: model.generate(
            ids, attention_mask=(ids > 0).long(), max_new_tokens=tokens, **options
        ),
        lambda: rollout.generate(
            jobs, Sampling(group=4, max_new_tokens=tokens, stop=(-1,), temperature=1.0)
        ),
        repeats=1,
    )
    row(length, tokens, f"{theirs:.1f} s", f"{theirs / ours:.1f}x")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).to(current_device())
    rollout = TransformersEngine(model.config, torch.float32, 32)
    rollout.receive({name: weight.detach() for name, weight in model.named_parameters()})
    header("Prompt", "Response", "generate", "Speed-up")
    for length, tokens in (20, 16), (90, 256):
        compare(model, rollout, length, tokens)
