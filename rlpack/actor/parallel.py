"""The parallel layout, and the process groups behind it."""

import atexit
import contextlib
import os
import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from rlpack.errors import InputError
from rlpack.ops.patching import environment_with
from rlpack.packing.arrays import check_positive

LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


@dataclass(frozen=True, kw_only=True)
class Parallel:
    """How one copy of a model is split. The ranks left over are data-parallel.

    Raises:
        InputError: A size is not a positive integer, or `vpp` has no pipeline to interleave.
    """

    tp: int = 1
    """Tensor parallelism."""
    pp: int = 1
    """Pipeline stages."""
    cp: int = 1
    """Context parallelism."""
    ep: int = 1
    """Expert parallelism. Experts are spread over the data- and context-parallel ranks."""
    vpp: int = 1
    """Model chunks on each stage of an interleaved pipeline."""
    sequence_parallel: bool = True
    """Takes effect when tp > 1."""

    def __post_init__(self) -> None:
        check_positive(tp=self.tp, pp=self.pp, cp=self.cp, ep=self.ep, vpp=self.vpp)
        if self.interleaved and self.pp == 1:
            raise InputError(f"vpp={self.vpp} interleaves a pipeline, so it needs pp > 1")
        object.__setattr__(self, "sequence_parallel", self.sequence_parallel and self.tp > 1)

    @property
    def interleaved(self) -> bool:
        """Whether each stage holds several chunks of the model."""
        return self.vpp > 1

    def check_world(self, ranks: int) -> None:
        """Raise an `InputError` unless this many ranks can take the layout."""
        if ranks % (self.tp * self.pp * self.cp):
            raise InputError(
                f"tp={self.tp}, pp={self.pp} and cp={self.cp} "
                f"do not divide the {ranks} running ranks"
            )
        ranks_for_experts = ranks // (self.tp * self.pp)
        if ranks_for_experts % self.ep:
            raise InputError(f"ep={self.ep} must divide dp * cp = {ranks_for_experts}")


def current_device() -> torch.device:
    """This rank's GPU, or the CPU if there is none."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def backend() -> str:
    """The back end for `torch.distributed` on this machine."""
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"


def cuda_calls() -> AbstractContextManager[Any]:
    """Surrounds Megatron code that asks tensors to be CUDA tensors."""
    if torch.cuda.is_available():
        return contextlib.nullcontext()
    from rlpack.actor.compat import cpu

    cpu.redirect_cuda()
    return cpu.TensorCalls()


def join(parallel: Parallel, timeout_minutes: float = 30) -> None:
    """Set up whatever process groups are missing: from torchrun's variables, or for one process.

    Raises:
        InputError: The ranks cannot take the layout, or Megatron is already set up with another.
    """
    from megatron.core import parallel_state as mpu
    from megatron.core.tensor_parallel import random

    launched_ranks = int(os.environ.get("WORLD_SIZE", 1))
    ranks = dist.get_world_size() if dist.is_initialized() else launched_ranks
    parallel.check_world(ranks)
    if not dist.is_initialized() or not mpu.model_parallel_is_initialized():
        # A process that is alone needs no port that others could reach.
        with environment_with(LOOPBACK if ranks == 1 else {}), cuda_calls():
            _start_torch(ranks)
            _start_megatron(parallel, timeout_minutes)

    running = {
        "tp": mpu.get_tensor_model_parallel_world_size(),
        "pp": mpu.get_pipeline_model_parallel_world_size(),
        "cp": mpu.get_context_parallel_world_size(),
        "ep": mpu.get_expert_model_parallel_world_size(),
        "vpp": mpu.get_virtual_pipeline_model_parallel_world_size() or 1,
    }
    if any(getattr(parallel, axis) != size for axis, size in running.items()):
        raise InputError(f"Megatron is already set up with {running}, which is not {parallel}")
    # rlpack's models have no dropout, so they need no random state for each rank.
    random.initialize_rng_tracker(inference_rng_tracker=True)


def _start_torch(ranks: int) -> None:
    if dist.is_initialized():
        return
    if torch.cuda.is_available() and "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if ranks == 1:
        dist.init_process_group(backend(), store=dist.HashStore(), rank=0, world_size=1)
        # NCCL chooses its interface at the first collective.
        dist.all_reduce(torch.zeros(1, device=current_device()))
    else:
        dist.init_process_group(backend())
    atexit.register(leave)


def _start_megatron(parallel: Parallel, timeout_minutes: float) -> None:
    from megatron.core import parallel_state as mpu

    if mpu.model_parallel_is_initialized():
        return
    mpu.initialize_model_parallel(
        tensor_model_parallel_size=parallel.tp,
        pipeline_model_parallel_size=parallel.pp,
        virtual_pipeline_model_parallel_size=parallel.vpp if parallel.interleaved else None,
        context_parallel_size=parallel.cp,
        expert_model_parallel_size=parallel.ep,
        distributed_timeout_minutes=timeout_minutes,
    )


def leave() -> None:
    """Free the process groups. Megatron's call alone would leak their threads."""
    from megatron.core import parallel_state as mpu

    mpu.destroy_model_parallel()
    if dist.is_initialized():
        dist.destroy_process_group()
