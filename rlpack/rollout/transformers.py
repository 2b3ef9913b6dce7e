"""The engine that needs no set-up: a transformers model, decoding in batches with a cache."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.initialization import no_init_weights

from rlpack.actor.parallel import current_device
from rlpack.models.hub import stacked_place
from rlpack.quant import Quantized
from rlpack.rollout.choosing import choose, ends_in_stop_string, random_numbers
from rlpack.rollout.decoding import ATTENTION, BatchCache, Memory
from rlpack.rollout.engine import EngineSpec, Job, Sample, Sampling, Weights
from rlpack.rollout.prefill import left_padded_mask, prefill

NO_TOKEN = -1


class TransformersEngine:
    """An `Engine` on a skeleton of zeros that the actor fills. It holds dequantised weights.

    Between the turns of an episode it keeps that episode's cache.
    """

    def __init__(self, spec: EngineSpec) -> None:
        config = copy.deepcopy(spec.config.get_text_config())
        config.tie_word_embeddings = spec.config.tie_word_embeddings
        vars(config).pop("quantization_config", None)
        with no_init_weights(), current_device():
            self.model = AutoModelForCausalLM.from_config(
                config, dtype=spec.dtype, attn_implementation=ATTENTION
            )
        self.model.eval()
        self.model.requires_grad_(False)
        self.model.tie_weights()
        self.weights = self.model.state_dict()
        for weight in self.weights.values():
            weight.zero_()
        self._spec = spec
        self._memories: dict[int | None, Memory] = {}

    def load(self, buckets: Iterable[Weights]) -> None:
        self._memories.clear()
        for bucket in buckets:
            for name, weight in bucket.items():
                target = self._target(name)
                if isinstance(weight, Quantized):
                    weight = weight.to(target.device).dequantize()
                target.copy_(weight)

    @torch.inference_mode()
    def generate(self, jobs: Sequence[Job], sampling: Sampling) -> list[Sample]:
        # An episode that does not come back in the next call is over.
        going_on = {job.episode for job in jobs} & self._memories.keys()
        self._memories = {episode: self._memories[episode] for episode in going_on}
        samples = []
        for batch in _batches(jobs, self._spec.batch_size):
            samples += self._generate_batch(batch, sampling)
        return samples

    def rest(self) -> None:
        self._memories.clear()

    @cached_property
    def _tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self._spec.description)

    def _target(self, name: str) -> Tensor:
        name = name.replace("model.language_model.", "model.")
        place = None if name in self.weights else stacked_place(name)
        if place is None:
            return self.weights[name]
        return place.half_of(self.weights[place.name][place.expert])

    def _start(self, groups: list[list[Job]]) -> tuple[BatchCache, Tensor]:
        """Run each group's prompt once, and give each job a copy of its cache and last logits."""
        prompts = [group[0].prompt for group in groups]
        seen = [self._memories.pop(group[0].episode, None) for group in groups]
        prefilled = prefill(self.model, prompts, seen)
        for_each_job = [made for made, group in zip(prefilled, groups, strict=True) for _ in group]
        cache = BatchCache(self.model.config, [made.memory for made in for_each_job])
        return cache, torch.stack([made.logits for made in for_each_job])

    def _generate_batch(self, groups: list[list[Job]], sampling: Sampling) -> list[Sample]:
        device = current_device()
        jobs = [job for group in groups for job in group]
        uniform = random_numbers(jobs, sampling.max_new_tokens).to(device)
        tokens = torch.full_like(uniform, NO_TOKEN, dtype=torch.long)
        log_probs = torch.zeros_like(uniform, dtype=torch.float32)
        stop = torch.tensor(sampling.stop, device=device)
        samples: dict[int, Sample] = {}

        cache, logits = self._start(groups)
        mask = left_padded_mask([len(job.prompt) for job in jobs], device)
        alive = torch.arange(len(jobs), device=device)
        for length in range(1, sampling.max_new_tokens + 1):
            chosen, chosen_log_probs = choose(logits, uniform[alive, length - 1], sampling)
            tokens[alive, length - 1] = chosen
            log_probs[alive, length - 1] = chosen_log_probs

            stops = torch.isin(chosen, stop)
            if sampling.stop_strings:
                written = tokens[alive, :length]
                stops |= ends_in_stop_string(self._tokenizer, written, sampling.stop_strings)
            ends = stops | (length == sampling.max_new_tokens)
            ended_rows = ends.nonzero()[:, 0].tolist()
            for row in ended_rows:
                number = int(alive[row])
                ids, scores = (x[number, :length].cpu().numpy() for x in (tokens, log_probs))
                samples[number] = Sample(ids, scores, is_truncated=not stops[row])
                job = jobs[number]
                if job.episode is not None:  # the model has not seen the last token yet
                    seen = np.concatenate([job.prompt, ids[:-1]])
                    self._memories[job.episode] = cache.memory(row, seen, mask[row])
            if len(samples) == len(jobs):
                break
            if ended_rows:
                kept = cache.keep(~ends)
                alive, chosen, mask = (x[kept] for x in (alive, chosen, mask))

            positions = mask.sum(1, keepdim=True)
            mask = F.pad(mask, (0, 1), value=True)
            output = self.model(chosen[:, None], mask, positions, cache, use_cache=True)
            logits = output.logits[:, -1]
        return [samples[number] for number in range(len(jobs))]


def _batches(jobs: Sequence[Job], size: int) -> Iterator[list[list[Job]]]:
    """Neighbours with one prompt form a group. A batch has whole groups, and at least one."""
    batch: list[list[Job]] = []
    count = 0
    for _, members in itertools.groupby(jobs, lambda job: (job.group, job.prompt.tobytes())):
        group = list(members)
        if batch and count + len(group) > size:
            yield batch
            batch = []
            count = 0
        batch.append(group)
        count += len(group)
    if batch:
        yield batch
