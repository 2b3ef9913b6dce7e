"""The workloads at full length on one GPU, at Qwen3-1.7B's shape. Needs neither Ray nor TE."""

import argparse
import dataclasses
import random
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig

from benchmarks import actor as bench
from benchmarks import workloads
from benchmarks.baselines import PrefixGrouped, Verl
from benchmarks.measure import header, row, seconds
from rlpack import ChunkTable, preprocess_thd
from rlpack.ops.attention import attention
from rlpack.ops.runs import Runs
from rlpack.packing.spec import round_up

GROUPS = {"gsm8k": 128, "few-shot": 48, "long-doc": 1, "long-cot": 1, "episodes": 2, "turns": 1}
VERL_BUDGET = 16384
SHAPE = dict(
    hidden_size=2048,
    intermediate_size=6144,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
)


def measure(call):
    """The median seconds and peak GiB of three more runs, or None if it does not fit."""
    try:
        call()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return seconds(call)[0], (torch.cuda.max_memory_allocated() - before) / 2**30
    except torch.OutOfMemoryError:
        return None


def workload_row(name, actors, made):
    budget = max(VERL_BUDGET, round_up(int(made.lengths.max()), 128))
    for actor in actors:
        bench.set_budget(actor, budget)
    bf16 = actors[0]
    on_device = made.tensors("cuda")
    verl = [measure(Verl(bf16, on_device, fused).update) for fused in (False, True)]
    grouped = measure(PrefixGrouped(bf16, made).update)
    ours = [measure(partial(bench.update, actor, made.tensors())) for actor in actors]

    fastest_verl = min(filter(None, verl), default=None)
    cells = [describe(result) for result in (*verl, grouped, *ours)]
    row(name, *cells, ratio(fastest_verl, ours[0]), ratio(*ours))


def describe(result):
    return "{:.2f} s, {:.1f} GiB".format(*result) if result else "out of memory"


def ratio(slower, faster):
    return f"{slower[0] / faster[0]:.2f}x" if slower and faster else ""


def tuning(actor, batch):
    """What the defaults rest on: the head's chunk size, and the attention kernels."""
    header("Choice", "Time")
    for size in 512, 1024, 2048, 4096:
        actor.options = dataclasses.replace(actor.options, head_chunks=ChunkTable([1], [size]))
        row(
            f"gsm8k, head chunks of {size}",
            "{:.3f} s, {:.1f} GiB".format(*measure(lambda: bench.update(actor, batch))),
        )
    for prefix in 0, 3000:
        ids = torch.randint(1000, (4, 4000))
        ids[:, :prefix] = 0
        runs = Runs.of(preprocess_thd(ids, share_prefix=prefix > 0).index)
        elapsed = attention_seconds(partial(attention, runs=runs), len(runs.queries))
        row(f"attention, 4 x 4,000 that share {prefix}", f"{elapsed * 1e3:.2f} ms")
    elapsed = attention_seconds(flash_attention, 16000)
    row("attention, 4 x 4,000, torch's flash kernel", f"{elapsed * 1e3:.2f} ms")


def flash_attention(*operands):
    batched = (x.unflatten(0, (4, -1)).transpose(1, 2) for x in operands)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(*batched, is_causal=True, enable_gqa=True)


def attention_seconds(kernel, rows):
    like = dict(device="cuda", dtype=torch.bfloat16, requires_grad=True)
    operands = [torch.randn(rows, heads, 128, **like) for heads in (16, 8, 8)]
    upstream = torch.randn_like(kernel(*operands))
    (elapsed,) = seconds(
        lambda: torch.autograd.grad(kernel(*operands), operands, upstream), loops=5
    )
    return elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", help="GSM8K's example_model_solutions.jsonl")
    parser.add_argument("--tau-bench", help="tau-bench's gpt-4o-airline.json")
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
    actors = [bench.random_actor(config, fp8=fp8, **settings) for fp8 in (None, "blockwise")]
    files = options.gsm8k, options.tau_bench
    batches = {
        name: workloads.make(name, count, config.vocab_size, options.seed, *files, full_length=True)
        for name, count in GROUPS.items()
    }
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, seed {options.seed}")
    header(
        "",
        "verl",
        "verl, fused head",
        "prefix-grouper",
        "rlpack bf16",
        "rlpack FP8",
        "Over the faster verl",
        "FP8 over bf16",
    )
    for name in options.workloads:
        workload_row(name, actors, batches[name])
    tuning(actors[0], batches["gsm8k"].tensors())


if __name__ == "__main__":
    main()
