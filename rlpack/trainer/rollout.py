"""Generation. Each sample's randomness comes from its own seed, so neither batching nor ranks change it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rlpack.actor import hub
from rlpack.actor.parallel import current_device
from rlpack.quant import Quantized


class Job(NamedTuple):
    prompt: np.ndarray
    seed: tuple[int, ...]


class Sample(NamedTuple):
    tokens: np.ndarray
    """The response, with its stop token if it has one."""
    log_probs: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Sampling:
    group: int
    max_new_tokens: int
    stop: tuple[int, ...]
    temperature: float
    """0 takes the likeliest token."""


class Rollout(Protocol):
    def receive(self, weights: Mapping[str, Tensor | Quantized]) -> None:
        """Take a bucket of weights under Hugging Face names."""

    def generate(self, jobs: Sequence[Job], sampling: Sampling) -> list[Sample]:
        """`sampling.group` samples for each job, in order."""


class TransformersRollout:
    """Batched decoding with a KV cache, on a skeleton of zeros that the actor fills."""

    def __init__(self, config: Any, dtype: torch.dtype, batch_size: int) -> None:
        from transformers import AutoModelForCausalLM
        from transformers.initialization import no_init_weights

        from rlpack.trainer.decoding import ATTENTION

        config = copy.deepcopy(config)
        vars(config).pop("quantization_config", None)
        with no_init_weights(), current_device():
            self.model = AutoModelForCausalLM.from_config(
                config, dtype=dtype, attn_implementation=ATTENTION
            )
        self.model.eval().requires_grad_(False).tie_weights()
        self.weights, self.batch_size = dict(self.model.named_parameters()), batch_size
        for weight in self.weights.values():
            weight.zero_()

    def receive(self, weights: Mapping[str, Tensor | Quantized]) -> None:
        for name, weight in weights.items():
            whole, expert, half = (None if name in self.weights else hub.stacked(name)) or (
                name,
                ...,
                None,
            )
            target = (
                self.weights[whole][expert]
                if half is None
                else self.weights[whole][expert].chunk(2)[half]
            )
            target.copy_(
                weight.to(target.device).dequantize() if isinstance(weight, Quantized) else weight
            )

    @torch.inference_mode()
    def generate(self, jobs: Sequence[Job], sampling: Sampling) -> list[Sample]:
        step = max(self.batch_size // sampling.group, 1)
        return [
            sample
            for i in range(0, len(jobs), step)
            for sample in self._batch(jobs[i : i + step], sampling)
        ]

    def _batch(self, jobs: Sequence[Job], sampling: Sampling) -> list[Sample]:
        from rlpack.trainer.decoding import KvCache

        device, group, limit = current_device(), sampling.group, sampling.max_new_tokens
        prompts = [torch.tensor(job.prompt, dtype=torch.long) for job in jobs]
        ids = torch.nn.utils.rnn.pad_sequence(prompts, True, -1, "left").to(device)
        noise = [
            np.random.default_rng([*job.seed, i]).random(limit)
            for job in jobs
            for i in range(group)
        ]
        uniform, stop = (
            torch.tensor(np.array(noise), device=device),
            torch.tensor(sampling.stop, device=device),
        )
        tokens, log_probs = (
            torch.full_like(uniform, -1, dtype=torch.long),
            torch.zeros_like(uniform, dtype=torch.float),
        )

        # Each prompt is prefilled once, and its cache is then copied for the group.
        mask, cache, alive = ids >= 0, KvCache(), torch.arange(len(uniform), device=device)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        out = self.model(ids.clamp(min=0), mask, positions, cache, use_cache=True, logits_to_keep=1)
        cache.repeat(group)
        logits, mask = (
            out.logits[:, -1].repeat_interleave(group, 0),
            mask.repeat_interleave(group, 0),
        )
        for t in range(limit):
            chosen, log_probs[alive, t] = _choose(logits, uniform[alive, t], sampling.temperature)
            tokens[alive, t] = chosen
            going = ~torch.isin(chosen, stop)
            if (count := int(going.sum())) == 0 or t == limit - 1:
                break
            if count < len(alive):
                kept = cache.keep(going)
                alive, chosen, mask = alive[kept], chosen[kept], mask[kept]
            position, mask = (
                mask.sum(1, keepdim=True),
                torch.nn.functional.pad(mask, (0, 1), value=True),
            )
            logits = self.model(chosen[:, None], mask, position, cache, use_cache=True).logits[
                :, -1
            ]
        rows = zip(tokens.cpu().numpy(), log_probs.cpu().numpy(), strict=True)
        return [Sample(row[row >= 0], scores[row >= 0]) for row, scores in rows]


def _choose(logits: Tensor, uniform: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Invert the cumulative distribution at each row's own random number."""
    every = (logits.float() / (temperature or 1)).log_softmax(-1)
    if temperature == 0:
        chosen = every.argmax(-1, keepdim=True)
    else:
        cumulative = every.exp().cumsum(-1, dtype=torch.float64)
        chosen = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
        chosen.clamp_(max=logits.shape[-1] - 1)
    return chosen[:, 0], every.gather(1, chosen)[:, 0]
