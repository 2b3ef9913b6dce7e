"""A checkpoint of SmolLM2-135M: its time with and without checksums, and its extra memory."""

import shutil
import statistics
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch

import rlpack
from benchmarks.measure import header, row
from benchmarks.workloads import SMOL
from rlpack.actor.checkpoint import saving
from rlpack.ops.patching import replaced

REPEATS = 7
POLL_SECONDS = 0.002


def timed_save(folder, actor, optimizer):
    start = time.perf_counter()
    saving.save(folder, actor, optimizer)
    elapsed = time.perf_counter() - start
    shutil.rmtree(folder)
    return elapsed


def extra_memory(call):
    """The most that the process holds during the call, above what it held before."""
    process = psutil.Process()
    sizes = [process.memory_info().rss]
    thread = threading.Thread(target=call)
    thread.start()
    while thread.is_alive():
        sizes.append(process.memory_info().rss)
        time.sleep(POLL_SECONDS)
    return max(sizes) - sizes[0]


def main():
    actor = rlpack.Actor.from_pretrained(SMOL)
    optimizer = rlpack.Optimizer(actor, lr=1e-6)
    actor.backward(torch.arange(64)[None], None, None, lambda log_probs, entropy: -log_probs)
    optimizer.step()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "checkpoint")
        memory = extra_memory(lambda: timed_save(folder, actor, optimizer))
        checked = []
        unchecked = []
        for _ in range(REPEATS):
            checked.append(timed_save(folder, actor, optimizer))
            with replaced(saving, "file_checksum", lambda _: ""):
                unchecked.append(timed_save(folder, actor, optimizer))
    with_checksums = statistics.median(checked)
    without = statistics.median(unchecked)
    header("Save", "Without checksums", "Checksums add", "Extra memory")
    share = with_checksums / without - 1
    row(f"{with_checksums:.2f} s", f"{without:.2f} s", f"{share:.0%}", f"{memory / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
