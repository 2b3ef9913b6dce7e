"""The engine that needs no set-up: a transformers model, decoding in batches with a KV cache."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from rlpack.actor.parallel import current_device
from rlpack.models.hub import stacked_place
from rlpack.quant import Quantized
from rlpack.rollout.decoding import ATTENTION, KvCache
from rlpack.rollout.engine import Job, Sample, Sampling

NO_TOKEN = -1


class TransformersEngine:
    """An `Engine` on a skeleton of zeros that the actor fills. It holds dequantised weights."""

    def __init__(self, config: Any, dtype: torch.dtype, batch_size: int) -> None:
        config = copy.deepcopy(config)
        vars(config).pop("quantization_config", None)
        with no_init_weights(), current_device():
            self.model = AutoModelForCausalLM.from_config(
                config, dtype=dtype, attn_implementation=ATTENTION
            )
        self.model.eval()
        self.model.requires_grad_(False)
        self.model.tie_weights()
        self.batch_size = batch_size
        self.weights = dict(self.model.named_parameters())
        for weight in self.weights.values():
            weight.zero_()

    def receive(self, weights: Mapping[str, Tensor | Quantized]) -> None:
        for name, weight in weights.items():
            target = self._target(name)
            if isinstance(weight, Quantized):
                weight = weight.to(target.device).dequantize()
            target.copy_(weight)

    @torch.inference_mode()
    def generate(self, jobs: Sequence[Job], sampling: Sampling) -> list[Sample]:
        jobs_at_a_time = max(self.batch_size // sampling.group, 1)
        samples = []
        for start in range(0, len(jobs), jobs_at_a_time):
            samples += self._generate_batch(jobs[start : start + jobs_at_a_time], sampling)
        return samples

    def _target(self, name: str) -> Tensor:
        place = None if name in self.weights else stacked_place(name)
        if place is None:
            return self.weights[name]
        return place.half_of(self.weights[place.name][place.expert])

    def _generate_batch(self, jobs: Sequence[Job], sampling: Sampling) -> list[Sample]:
        device = current_device()
        uniform = _random_numbers(jobs, sampling).to(device)
        stop = torch.tensor(sampling.stop, device=device)
        tokens = torch.full_like(uniform, NO_TOKEN, dtype=torch.long)
        log_probs = torch.zeros_like(uniform, dtype=torch.float32)

        cache = KvCache()
        logits, mask = self._prefill(jobs, sampling.group, cache)
        alive = torch.arange(len(uniform), device=device)
        for column in range(sampling.max_new_tokens):
            chosen, chosen_log_probs = choose(logits, uniform[alive, column], sampling.temperature)
            tokens[alive, column] = chosen
            log_probs[alive, column] = chosen_log_probs

            goes_on = ~torch.isin(chosen, stop)
            going_on = int(goes_on.sum())
            if going_on == 0 or column == sampling.max_new_tokens - 1:
                break
            if going_on < len(alive):
                kept = cache.keep(goes_on)
                alive = alive[kept]
                chosen = chosen[kept]
                mask = mask[kept]
            positions = mask.sum(1, keepdim=True)
            mask = F.pad(mask, (0, 1), value=True)
            output = self.model(chosen[:, None], mask, positions, cache, use_cache=True)
            logits = output.logits[:, -1]

        samples = []
        for row, row_log_probs in zip(tokens.cpu().numpy(), log_probs.cpu().numpy(), strict=True):
            is_token = row != NO_TOKEN
            samples.append(Sample(row[is_token], row_log_probs[is_token]))
        return samples

    def _prefill(self, jobs: Sequence[Job], group: int, cache: KvCache) -> tuple[Tensor, Tensor]:
        """Run each prompt once, and copy its cache, last logits and mask for its group."""
        prompts = [torch.tensor(job.prompt, dtype=torch.long) for job in jobs]
        ids = pad_sequence(prompts, batch_first=True, padding_value=NO_TOKEN, padding_side="left")
        ids = ids.to(current_device())
        mask = ids != NO_TOKEN
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        output = self.model(ids * mask, mask, positions, cache, use_cache=True, logits_to_keep=1)
        cache.repeat(group)
        return output.logits[:, -1].repeat_interleave(group, 0), mask.repeat_interleave(group, 0)


def _random_numbers(jobs: Sequence[Job], sampling: Sampling) -> Tensor:
    """[samples, max_new_tokens], uniform in [0, 1), each row from its own seed."""
    rows = []
    for job in jobs:
        for member in range(sampling.group):
            generator = np.random.default_rng([*job.seed, member])
            rows.append(generator.random(sampling.max_new_tokens))
    return torch.from_numpy(np.stack(rows))


def choose(logits: Tensor, uniform: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """[n] tokens and their log-probs, by inverting each row's distribution at its own number."""
    log_probs = (logits.float() / (temperature or 1)).log_softmax(-1)
    if temperature == 0:
        chosen = log_probs.argmax(-1, keepdim=True)
    else:
        cumulative = log_probs.exp().cumsum(-1, dtype=torch.float64)
        # Rounding leaves the total a little off 1.
        targets = uniform[:, None] * cumulative[:, -1:]
        chosen = torch.searchsorted(cumulative, targets, right=True)
        chosen.clamp_(max=logits.shape[-1] - 1)
    return chosen[:, 0], log_probs.gather(1, chosen)[:, 0]
