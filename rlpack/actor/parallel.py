"""The parallel layout, and the process groups behind it."""

import atexit
import contextlib
import os
import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from rlpack.packing.arrays import check_positive

LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


@dataclass(frozen=True, kw_only=True)
class Parallel:
    """How one copy of a model is split. The ranks left over are data-parallel."""

    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    """Experts are spread over the data- and context-parallel ranks."""
    vpp: int = 1
    """Model chunks on each stage of an interleaved pipeline."""
    sequence_parallel: bool = True
    """Takes effect when tp > 1."""

    def __post_init__(self) -> None:
        check_positive(tp=self.tp, pp=self.pp, cp=self.cp, ep=self.ep, vpp=self.vpp)
        if self.vpp > 1 and self.pp == 1:
            raise ValueError(f"vpp={self.vpp} interleaves a pipeline, so it needs pp > 1")
        object.__setattr__(self, "sequence_parallel", self.sequence_parallel and self.tp > 1)

    def check_world(self, ranks: int) -> None:
        if ranks % (self.tp * self.pp * self.cp):
            raise ValueError(
                f"tp={self.tp}, pp={self.pp} and cp={self.cp} do not divide the {ranks} running ranks"
            )
        if (available := ranks // (self.tp * self.pp)) % self.ep:
            raise ValueError(f"ep={self.ep} must divide dp * cp = {available}")


def current_device() -> torch.device:
    return (
        torch.device("cuda", torch.cuda.current_device())
        if torch.cuda.is_available()
        else torch.device("cpu")
    )


def backend() -> str:
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"


def cuda_calls() -> AbstractContextManager[Any]:
    """Surrounds Megatron code that asks tensors to be CUDA tensors."""
    if torch.cuda.is_available():
        return contextlib.nullcontext()
    from rlpack.actor import cpu

    cpu.redirect_cuda()
    return cpu.tensor_calls()


def join(parallel: Parallel, timeout_minutes: float = 30) -> None:
    """Set up whatever process groups are missing: from torchrun's variables, or for this process alone."""
    from megatron.core import parallel_state as mpu
    from megatron.core.tensor_parallel import random

    ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    parallel.check_world(ranks)
    with mock.patch.dict(os.environ, LOOPBACK if ranks == 1 else {}), cuda_calls():
        if not dist.is_initialized():
            if torch.cuda.is_available() and "LOCAL_RANK" in os.environ:
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
            dist.init_process_group(backend(), **(alone if ranks == 1 else {}))
            atexit.register(leave)
            if ranks == 1:  # NCCL chooses its interface at the first collective
                dist.all_reduce(torch.zeros(1, device=current_device()))
        if not mpu.model_parallel_is_initialized():
            mpu.initialize_model_parallel(
                tensor_model_parallel_size=parallel.tp,
                pipeline_model_parallel_size=parallel.pp,
                virtual_pipeline_model_parallel_size=parallel.vpp if parallel.vpp > 1 else None,
                context_parallel_size=parallel.cp,
                expert_model_parallel_size=parallel.ep,
                distributed_timeout_minutes=timeout_minutes,
            )
    running = {
        "tp": mpu.get_tensor_model_parallel_world_size(),
        "pp": mpu.get_pipeline_model_parallel_world_size(),
        "cp": mpu.get_context_parallel_world_size(),
        "ep": mpu.get_expert_model_parallel_world_size(),
        "vpp": mpu.get_virtual_pipeline_model_parallel_world_size() or 1,
    }
    if any(getattr(parallel, axis) != size for axis, size in running.items()):
        raise ValueError(f"Megatron is already set up with {running}, which is not {parallel}")
    random.initialize_rng_tracker(inference_rng_tracker=True)  # rlpack's models have no dropout


def leave() -> None:
    """Free the process groups. Megatron's call alone would leak their threads."""
    from megatron.core import parallel_state as mpu

    mpu.destroy_model_parallel()
    if dist.is_initialized():
        dist.destroy_process_group()
