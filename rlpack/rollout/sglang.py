"""SGLang as a rollout engine. Token ids go both ways, and weights go through a folder.

A folder needs no common version of torch or NCCL, so the server may have a Python of its own. And
it is the one way in on which SGLang lays quantised weights out again for its kernels.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlpack.errors import WorkerError
from rlpack.models import hub, saving
from rlpack.rollout.engine import EngineSpec, Job, Sample, Sampling, Weights, by_group
from rlpack.rollout.sglang_server import OwnServer, Server

FILE_BYTES = 512 * 2**20
ALL_TOKENS = -1


class SglangEngine:
    """An `Engine` that starts a server on this worker's device, or joins the given ones.

    It draws its own random numbers: SGLang's seeded sampling needs kernels that a CPU lacks.
    """

    def __init__(self, spec: EngineSpec) -> None:
        options = spec.server
        self._spec = spec
        self._servers = [Server(url, options.key, options.timeout) for url in options.addresses]
        self._is_resting = False
        # Other machines' servers must be able to read the weights.
        self._scratch = options.run_folder / "sglang"
        if not options.addresses:
            self._scratch = Path(tempfile.mkdtemp(prefix="rlpack-sglang-"))

    def load(self, buckets: Iterable[Weights]) -> None:
        spec = self._spec
        folder = self._scratch / "model"
        format = None if spec.quantization is None else saving.folder_format(spec.quantization)
        saving.save_model(
            folder, _in_files(buckets), spec.config, spec.dtype, format, spec.description
        )
        torch.cuda.empty_cache()  # the server takes what the actor has let go of
        if not self._servers:
            self._servers = [OwnServer(spec, folder, self._scratch)]
        else:
            self._update(folder)
        for file in hub.weight_files(folder):
            file.unlink()

    def generate(self, jobs: Sequence[Job], sampling: Sampling) -> list[Sample]:
        def ask(server: Server, share: list[Job]) -> list[Sample]:
            answers = server.call("generate", _request(share, sampling)) if share else []
            return [_sample(answer["meta_info"], sampling) for answer in answers]

        count = len(self._servers)
        with ThreadPoolExecutor(count) as threads:
            return by_group(
                jobs, count, lambda shares: list(threads.map(ask, self._servers, shares))
            )

    def rest(self) -> None:
        options = self._spec.server
        # SGLang can release only a GPU's memory.
        if options.shares_device and not options.addresses and torch.cuda.is_available():
            self._servers[0].call("release_memory_occupation", {})
            self._is_resting = True

    def _update(self, folder: Path) -> None:
        if self._is_resting:
            self._servers[0].call("resume_memory_occupation", {})
            self._is_resting = False

        def update(server: Server) -> None:
            # This also empties the server's cache of prefixes, which the old weights filled.
            answer = server.call("update_weights_from_disk", {"model_path": str(folder)})
            if not answer["success"]:
                raise WorkerError(
                    f"SGLang at {server.address} took no weights: {answer['message']}"
                )

        with ThreadPoolExecutor(len(self._servers)) as threads:
            list(threads.map(update, self._servers))


def _in_files(buckets: Iterable[Weights]) -> Iterator[Weights]:
    """A rollout worker gets one tensor at a time."""
    together: dict[str, Any] = {}
    size = 0
    for bucket in buckets:
        together.update(bucket)
        size += sum(weight.nbytes for weight in bucket.values())
        if size >= FILE_BYTES:
            yield together
            together = {}
            size = 0
    if together:
        yield together


def _request(jobs: Sequence[Job], sampling: Sampling) -> dict[str, Any]:
    # Each is spelt out, or the server would take the model's own defaults.
    parameters = {
        "max_new_tokens": sampling.max_new_tokens,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k or ALL_TOKENS,
        "top_p": sampling.top_p,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "stop_token_ids": list(sampling.stop),
        "stop": list(sampling.stop_strings),
    }
    return {
        "input_ids": [job.prompt.tolist() for job in jobs],
        "sampling_params": parameters,
        "return_logprob": True,
        "return_sampling_mask": sampling.truncates,
    }


def _sample(about: dict[str, Any], sampling: Sampling) -> Sample:
    reason = about["finish_reason"]
    if reason["type"] == "abort":
        raise WorkerError(f"SGLang gave up a response: {reason.get('message')}")
    log_probs, tokens, _texts = zip(*about["output_token_logprobs"], strict=True)
    if sampling.truncates:  # the ones above are from before top-k and top-p
        log_probs = about["output_token_sampling_logprobs"]
    return Sample(np.array(tokens), np.array(log_probs, np.float32), reason["type"] == "length")
