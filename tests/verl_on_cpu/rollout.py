"""A rollout that writes the same responses whatever the weights, and records those weights."""

import collections
import os
import random
from pathlib import Path

import ray
import torch
import torch.distributed as dist
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, TokenOutput

WEIGHTS_FOLDER = "RLPACK_TEST_WEIGHTS"
DIGITS = 10  # the first tokens of the vocabulary
LONGEST_RESPONSE = 24


class Server:
    def __init__(self):
        self.calls = collections.Counter()

    def generate(self, prompt_ids, **_):
        """The n-th response to a prompt is always the same."""
        prompt = tuple(prompt_ids)
        self.calls[prompt] += 1
        rng = random.Random(str((prompt, self.calls[prompt])))
        ids = rng.choices(range(DIGITS), k=rng.randint(1, LONGEST_RESPONSE))
        log_probs = [-rng.random() for _ in ids]
        return TokenOutput(token_ids=ids, log_probs=log_probs, extra_fields={"global_steps": 0})


class Replica(RolloutReplica):
    async def launch_servers(self):
        self._server_handle = ray.remote(num_cpus=0)(Server).remote()
        self._server_address = "127.0.0.1:0"


class WeightRecorder(BaseRollout):
    async def update_weights(self, weights, global_steps, **_):
        whole = {name: tensor.clone() for name, tensor in weights}
        if dist.get_rank() == 0:
            torch.save(whole, Path(os.environ[WEIGHTS_FOLDER], f"{global_steps}.pt"))

    async def resume(self, tags):
        """It holds no memory."""

    async def release(self):
        """It holds no memory."""
