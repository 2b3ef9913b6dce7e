"""The workloads at full length on one GPU, at Qwen3-1.7B's shape. Needs neither Ray nor TE."""

import argparse
import dataclasses
import random

import torch
from transformers import AutoConfig

from benchmarks import actor as bench
from benchmarks import peers, workloads
from benchmarks.measure import header, row, seconds
from rlpack import ChunkTable, preprocess_thd
from rlpack.ops import gpu_attention
from rlpack.ops.runs import Runs
from rlpack.packing.spec import round_up

GROUPS = {"gsm8k": 128, "few-shot": 48, "long-doc": 1, "long-cot": 1}
SHAPE = dict(
    hidden_size=2048,
    intermediate_size=6144,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
)


def measure(call):
    """Seconds and peak GiB of a second run, or None if it does not fit."""
    try:
        call()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return seconds(call, repeats=1)[0], (torch.cuda.max_memory_allocated() - before) / 2**30
    except torch.OutOfMemoryError:
        return None


def workload_row(name, actors, batch, fused):
    bf16, fp8 = actors
    for actor in actors:
        budget = max(16384, round_up(int(batch[1].sum(1).max()), 128))
        actor.packing = dataclasses.replace(actor.packing, max_tokens=budget)
    on_device = [x.cuda() for x in batch]
    calls = [bench.Baseline(bf16, on_device), bench.Baseline(bf16, on_device, fused)]
    results = [
        measure(call)
        for call in (*calls, *(lambda a=a: bench.update(a, batch) for a in (bf16, fp8)))
    ]
    ratios = [
        f"{results[a][0] / results[b][0]:.2f}x" if results[a] and results[b] else ""
        for a, b in ((0, 2), (1, 2), (2, 3))
    ]
    row(
        name, *(f"{r[0]:.2f} s, {r[1]:.1f} GiB" if r else "out of memory" for r in results), *ratios
    )


def tuning(actor, batch):
    """What the defaults rest on: the head's chunk size, and the kernel for plain packing."""
    header("Choice", "Time")
    for size in 512, 1024, 2048, 4096:
        actor.options = dataclasses.replace(actor.options, head_chunks=ChunkTable([1], [size]))
        row(
            f"gsm8k, head chunks of {size}",
            "{:.3f} s, {:.1f} GiB".format(*measure(lambda: bench.update(actor, batch))),
        )
    runs = Runs.of(preprocess_thd(torch.ones(4, 4000, dtype=torch.long)).index)
    q, k, v = (
        torch.randn(len(runs.reach), h, 128, device="cuda").bfloat16().requires_grad_()
        for h in (16, 8, 8)
    )
    for kernel in gpu_attention.varlen, gpu_attention.flex:
        (elapsed,) = seconds(
            lambda kernel=kernel: kernel(q, k, v, runs, None).sum().backward(), loops=5
        )
        row(f"attention on 4 x 4,000, {kernel.__name__}", f"{elapsed * 1e3:.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=workloads.NAMES, choices=workloads.NAMES)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--backend", default="torch", choices=["torch", "te"])
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    config = AutoConfig.for_model(
        "qwen3", num_hidden_layers=options.layers, tie_word_embeddings=True, **SHAPE
    )
    settings = dict(dtype=torch.bfloat16, recompute=True, backend=options.backend)
    actors, fused = (
        [bench.random_actor(config, fp8=fp8, **settings) for fp8 in (None, "blockwise")],
        peers.fused_forward(),
    )
    batches = {
        name: workloads.make(
            name, count, config.vocab_size, options.seed, full_length=True
        ).tensors()
        for name, count in GROUPS.items()
    }
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, seed {options.seed}")
    header(
        "",
        "verl",
        "verl, fused head",
        "rlpack bf16",
        "rlpack FP8",
        "Over verl",
        "Over fused",
        "FP8 over bf16",
    )
    for name in options.workloads:
        workload_row(name, actors, batches[name], fused)
    tuning(actors[0], batches["gsm8k"])


if __name__ == "__main__":
    main()
