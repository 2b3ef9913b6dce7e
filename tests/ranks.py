"""Run a function on real gloo ranks, on loopback."""

import multiprocessing
import os
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from rlpack.actor.parallel import LOOPBACK

multiprocessing.set_forkserver_preload(
    [
        "torch",
        "pytest",
        "rlpack.actor.optimizer",
        "transformers.models.llama.modeling_llama",
        "tests.reference",
        "tests.verl_on_cpu.workers",  # passed over where verl is not installed
    ]
)


def _rank(rank, count, folder, function, args):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", count)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=count, timeout=timedelta(seconds=120)
    )
    torch.save(function(*args), f"{folder}/{rank}")
    dist.barrier()
    dist.destroy_process_group()


def run(count, function, *args, timeout=150):
    """Each rank's result."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = torch.multiprocessing.start_processes(
            _rank, (count, folder, function, args), count, join=False, start_method="forkserver"
        )
        deadline = time.monotonic() + timeout
        while not ranks.join(timeout=1):
            if time.monotonic() > deadline:
                for process in ranks.processes:
                    process.kill()
                raise TimeoutError("the ranks hang")
        return [torch.load(Path(folder, str(rank)), weights_only=False) for rank in range(count)]
