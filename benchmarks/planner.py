"""Planning time, padding and balance on log-normal lengths, beside verl's planner."""

# ruff: noqa: B023
import time

import numpy as np
import torch

from benchmarks import peers
from benchmarks.measure import header, row, seconds
from rlpack import Cost, Spec, plan, prefix_tree
from rlpack.integrations.verl.padding import bshd_width, thd_bounds

SPEC, BUDGET, DP = Spec(tp=2, cp=2, sequence_parallel=True), 8192, 8


def verl_plan(lengths):
    """Its trainer's balance over ranks, then each rank's micro-batches."""
    balancing, micro_batches = peers.planner()
    loads = balancing.calculate_workload(torch.from_numpy(lengths)).tolist()
    ranks = []
    for share in balancing.get_seqlen_balanced_partitions(loads, DP, equal_size=True):
        offsets = torch.from_numpy(np.append(0, lengths[share].cumsum()))
        ids = torch.nested.nested_tensor_from_jagged(
            torch.empty(int(offsets[-1]), dtype=torch.int8), offsets
        )
        ranks.append([lengths[share][batch] for batch in micro_batches(ids, BUDGET * SPEC.cp)])
    return ranks


def main():
    rng = np.random.default_rng()
    header(
        "Samples",
        "Planner",
        "Time",
        "Micro-batches",
        "Padding",
        "Most rows on a rank",
        "Slowest rank / mean",
    )
    for count in 64, 1024, 65536, 655360:
        lengths = rng.lognormal(np.log(4000) - 0.18, 0.6, count).astype(int).clip(1, 16000)

        def report(name, elapsed, rows, costs):
            padding, slowest = 1 - lengths.sum() / sum(rows), max(costs) / np.mean(costs)
            row(
                f"{count:,}",
                name,
                f"{elapsed:.3f} s",
                len(rows),
                f"{padding:.1%}",
                max(rows) // 2,
                f"{slowest:.3f}",
            )

        for layout in "thd", "bshd":
            start, made = time.perf_counter(), plan(lengths, SPEC, BUDGET, DP, layout)
            report(f"rlpack {layout}", time.perf_counter() - start, np.ravel(made.rows), made.costs)
        if count <= 1024:
            start, ranks = time.perf_counter(), verl_plan(lengths)
            elapsed, batches = (
                time.perf_counter() - start,
                [batch for rank in ranks for batch in rank],
            )
            costs = [Cost()(np.concatenate(rank)).sum() for rank in ranks]
            report("verl thd", elapsed, [thd_bounds(b, 2, 2, fp8=True)[-1] for b in batches], costs)
            report(
                "verl bshd",
                elapsed,
                [len(b) * bshd_width(b.max(), len(b), 2, 2, fp8=True) for b in batches],
                costs,
            )

    header("Samples of 4,000 tokens, in groups of 8", "Tree and plan")
    for count in 1024, 8192, 81920:
        ids = torch.randint(150000, (count, 4000), dtype=torch.int32)
        ids[:, :3000] = ids[torch.randperm(count) // 8, :3000]
        mask = torch.ones(ids.shape, dtype=torch.bool)
        (elapsed,) = seconds(lambda: plan(prefix_tree(ids, mask), SPEC, BUDGET, DP), repeats=1)
        row(f"{count:,}", f"{elapsed:.2f} s")


if __name__ == "__main__":
    main()
