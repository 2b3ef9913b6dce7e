"""Count the rows that verl's ranks compute after its real balancing call. Nothing is timed."""

import numpy as np

from benchmarks import actor as bench
from benchmarks import workloads
from benchmarks.measure import header, row
from rlpack import Cost
from rlpack.integrations import verl
from rlpack.integrations.verl.samples import Samples
from rlpack.packing.cost import ALWAYS_SHARE
from rlpack.packing.schedule import Packing
from rlpack.packing.spec import Spec
from tests.verl_on_cpu import workers

MINI_BATCHES = 4
GROUPS_FOR_A_RANK = 8  # in a mini-batch: verl's default of 256 prompts, at dp 32
VOCABULARY = 49152


def driver_for(made, folder, dp, mini_batches):
    """verl's trainer with the samples that fill whole mini-batches, in their shuffled order."""
    size = len(made.samples) // (dp * mini_batches) * dp
    samples = made.samples[: size * mini_batches]
    config = workers.settings(
        *workers.overrides(folder, "fsdp"), f"actor_rollout_ref.actor.ppo_mini_batch_size={size}"
    )
    return workers.Driver(config, dp, workers.rollouts(samples), [s.group for s in samples])


def count(made, folder, dp, budget, cost):
    """Computed rows over the least possible, and the slowest rank's cost over the mean.

    No division can do with fewer rows than the distinct ones, plus on each further rank and in each
    further mini-batch the prefix that all samples have.
    """
    driver = driver_for(made, folder, dp, MINI_BATCHES)
    cells = driver.balance().view(dp, MINI_BATCHES, -1).numpy()
    everything = Samples.of(driver.data)
    tree = everything.batch(Packing(cost=ALWAYS_SHARE)).tree(everything.wanted)
    least = tree.lengths.sum() - tree.common.sum() + (dp * MINI_BATCHES - 1) * tree.common[1:].min()

    budget = max(budget, int(made.lengths.max()))
    packing = Packing(spec=Spec(recipe="none"), max_tokens=budget, cost=cost, lockstep=True)
    rows = 0
    costs = np.zeros((dp, MINI_BATCHES))
    for cell in np.ndindex(dp, MINI_BATCHES):
        samples = Samples.of(
            workers.select(driver.data.select("input_ids", "loss_mask"), cells[cell])
        )
        steps = samples.batch(packing).schedule(samples.wanted, dp=1, training=True).steps[0]
        rows += sum(packing.rows(step.piece) for step in steps if not step.action.resumes)
        costs[cell] = packing.price(steps)
    return rows / least, costs.max(0).sum() / costs.mean(0).sum()


def main():
    parser = bench.arguments(__doc__)
    parser.add_argument("--dp", type=int, nargs="+", default=[8, 32])
    options = parser.parse_args()
    config = bench.smol_config(bench.SMOL_LAYERS)
    header(f"Seed {options.seed}: rows over the least, slowest over mean", *options.workloads)
    with bench.saved_model(bench.smol_config(1)) as folder:
        for dp in options.dp:
            groups = round(dp * MINI_BATCHES * GROUPS_FOR_A_RANK * options.scale)
            cells = {verl.disable: [], verl.enable: []}
            for name in options.workloads:
                made = workloads.make(name, groups, VOCABULARY, options.seed)
                for switch, found in cells.items():
                    switch()
                    budget = workloads.SIZES[name].budget
                    rows, slowest = count(made, folder, dp, budget, Cost.from_config(config))
                    found.append(f"{rows:.2f}, {slowest:.2f}")
            row(f"dp {dp}, verl's order", *cells[verl.disable])
            row(f"dp {dp}, rlpack's order", *cells[verl.enable])


if __name__ == "__main__":
    main()
