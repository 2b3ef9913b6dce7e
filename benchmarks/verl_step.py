"""A step through verl's own workers at dp 2, with rlpack off and on. Needs `make frameworks`."""

import statistics
from functools import partial

import torch.distributed as dist

from benchmarks import actor as bench
from benchmarks import workloads
from benchmarks.measure import header, row, seconds
from benchmarks.verl_balance import driver_for
from rlpack.integrations import verl
from tests import ranks
from tests.verl_on_cpu import workers

DP = 2
MINI_BATCHES = 2
GROUPS = {"gsm8k": 24, "few-shot": 12, "long-doc": 4, "long-cot": 2, "episodes": 4, "turns": 2}
SWITCHES = (verl.disable, partial(verl.enable, skip_samples=False), verl.enable)


def step(switch, worker, driver, arrival):
    """The balancing, old log-probs and the update. Each rank plays the driver for itself."""
    switch()
    data = driver.data
    driver.batch.reorder([driver.batch.keys.index(key) for key in arrival])
    shares = driver.balance()
    own = workers.infer(worker, workers.select(data, shares[dist.get_rank()]), temperature=1.0)

    everyone = [None] * DP  # in place of verl's queue
    dist.all_gather_object(everyone, [sample.clone() for sample in own["log_probs"].unbind()])
    rows = [sample for samples in everyone for sample in samples]
    data["old_log_probs"] = workers.jagged(rows[place] for place in shares.flatten().argsort())

    def update(shares):
        share = workers.select(data, shares[dist.get_rank()])
        return workers.update(worker, share, len(data) // MINI_BATCHES, temperature=1.0)

    driver.update(update)
    dist.barrier()


def on_a_rank(folder, made, budget, options, dtype):
    changes = [
        f"actor_rollout_ref.actor.ppo_max_token_len_per_gpu={budget}",
        f"actor_rollout_ref.model.use_fused_kernels={not options.full_logits}",
    ]
    config = workers.settings(*workers.overrides(folder, options.engine, dtype), *changes)
    worker = workers.policy_worker(config)
    warm_up = workloads.make("gsm8k", 1, vocab=128, seed=0)
    for batch, repeats in (warm_up, 1), (made, options.repeats):
        driver = driver_for(batch, folder, DP, MINI_BATCHES)
        arrival = list(driver.batch.keys)
        skips = any(sample.advantage == 0 for sample in batch.samples)
        switches = SWITCHES if skips else SWITCHES[:-1]
        calls = [partial(step, switch, worker, driver, arrival) for switch in switches]
        times = seconds(*calls, repeats=repeats)
    assert driver.metrics["actor/rlpack/fell_back"] == 0
    return times[0], times[1], times[-1]


def main():
    parser = bench.arguments(__doc__)
    parser.add_argument("--engine", default="fsdp", choices=["fsdp", "fsdp2"])
    parser.add_argument("--full-logits", action="store_true", help="verl without its fused head")
    parser.set_defaults(dtypes=["bfloat16"])
    options = parser.parse_args()
    config = bench.smol_config(options.layers)
    print(f"seed {options.seed}, {options.layers} layers, {options.engine}")
    with bench.saved_model(config) as folder:
        for dtype in options.dtypes:
            header(dtype, "verl", "Step", "Without skipping", "Limit", "Samples skipped")
            ratios = []
            for name in options.workloads:
                made = bench.workload(name, config, options, GROUPS[name]).with_real_advantages()
                budget = max(workloads.SIZES[name].budget, int(made.lengths.max()))
                arguments = folder, made, budget, options, dtype
                stock, whole, ours = ranks.run(DP, on_a_rank, *arguments, timeout=3600)[0]
                ratios.append((stock / ours, stock / whole))
                skipped = statistics.fmean(sample.advantage == 0 for sample in made.samples)
                cells = [f"{ratio:.2f}x" for ratio in ratios[-1]]
                row(name, f"{stock:.1f} s", *cells, f"{made.limit():.2f}", f"{skipped:.0%}")
            means = map(statistics.geometric_mean, zip(*ratios, strict=True))
            row("geometric mean", "", *(f"{mean:.2f}x" for mean in means), "", "")


if __name__ == "__main__":
    main()
