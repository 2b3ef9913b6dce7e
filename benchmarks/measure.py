"""Timing, peak memory, and Markdown tables."""

import gc
import statistics
import time

import torch


def wait():
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def seconds(*calls, repeats=3, loops=1):
    """Each call's median time. The calls take turns, so that a noisy moment hits them alike."""
    timings = [[] for _ in calls]
    for _ in range(repeats):
        for index, call in enumerate(calls):
            wait()
            start = time.perf_counter()
            for _ in range(loops):
                call()
            wait()
            timings[index].append((time.perf_counter() - start) / loops)
    return [statistics.median(times) for times in timings]


def peak_bytes(call):
    """The most that torch's allocator holds during the call, above what it held before."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        call()
    events = [
        (e.start_ns(), e.nbytes())
        for e in profile.profiler.kineto_results.events()
        if e.name() == "[memory]"
    ]
    return int(torch.tensor([0] + [size for _, size in sorted(events)]).cumsum(0).max())


def header(*names):
    print()
    row(*names)
    print("|---" * len(names) + "|")


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
