"""What a small budget costs, what the last layer saves, and how near the update is to the peak."""

from functools import partial

import numpy as np
import torch

from benchmarks import actor as bench
from benchmarks.measure import header, row, seconds

UNLIMITED = 2**24
PRODUCT_SIDE = 3072
FLOPS_FOR_A_WEIGHT = 6  # a multiply and an add, once forward and twice backward


def with_budget(actor, batch, max_tokens):
    bench.set_budget(actor, max_tokens)
    bench.update(actor, batch)


def budgets(actor, made, repeats):
    """The time at a budget of the longest sample, over the time with no limit."""
    batch = made.tensors()
    longest = actor.packing.budget_for_whole(made.lengths)
    calls = [partial(with_budget, actor, batch, budget) for budget in (longest, UNLIMITED)]
    with bench.whole_last_layer():
        tight, free = seconds(*calls, repeats=repeats)
    return f"{tight / free:.2f}"


def last_layer(actor, made, repeats):
    """The speed-up from running the last layer only on rows that predict a token."""
    batch = made.tensors()

    def whole():
        with bench.whole_last_layer():
            bench.update(actor, batch)

    without, with_it = seconds(whole, partial(bench.update, actor, batch), repeats=repeats)
    return f"{without / with_it:.3f}x"


def rate(actor, made, repeats):
    """The update's useful operations a second, over those of one large matrix product."""
    config = actor.config
    batch = made.tensors()
    square = torch.randn(PRODUCT_SIDE, PRODUCT_SIDE).to(actor.options.dtype)
    bench.set_budget(actor, UNLIMITED)
    with bench.whole_last_layer():
        calls = partial(bench.update, actor, batch), lambda: square @ square
        update, product = seconds(*calls, repeats=repeats)

    layer_weights = sum(weight.numel() for weight in actor.model.decoder.parameters())
    row_equivalents = np.sum(actor.packing.cost(made.lengths)) / made.limit()
    head = config.vocab_size * config.hidden_size * int(batch.response.sum())
    operations = FLOPS_FOR_A_WEIGHT * (layer_weights * row_equivalents + head)
    return f"{operations / update / (2 * PRODUCT_SIDE**3 / product):.0%}"


MEASURES = {"budgets": budgets, "last-layer": last_layer, "rate": rate}


def main():
    parser = bench.arguments(__doc__)
    parser.add_argument("measure", choices=MEASURES)
    options = parser.parse_args()
    config = bench.smol_config(options.layers)
    batches = [bench.workload(name, config, options) for name in options.workloads]
    header(f"seed {options.seed}", *options.workloads)
    for dtype in options.dtypes:
        actor = bench.random_actor(config, dtype=getattr(torch, dtype))
        row(dtype, *(MEASURES[options.measure](actor, made, options.repeats) for made in batches))


if __name__ == "__main__":
    main()
