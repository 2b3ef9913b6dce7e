"""rlpack on and off in verl's engine, and beside padded transformers. Needs `make frameworks`."""

import statistics

import torch
import torch.nn.functional as F
from megatron.core.transformer.module import Float16Module
from transformers import AutoModelForCausalLM

from benchmarks import actor as bench
from benchmarks import verl_engine
from benchmarks.baselines import token_loss
from benchmarks.measure import header, row, seconds
from benchmarks.workloads import SIZES
from rlpack.integrations import transformers, verl

PADDED_SAMPLES = 8


def through_verl(config, made, budget, dtype, repeats):
    model = bench.random_actor(config, dtype=dtype).model
    is_half = dtype == torch.bfloat16
    engine = verl_engine.engine(Float16Module(model.config, model) if is_half else model)
    batch = made.tensors()

    def run(switch, rows=slice(None)):
        switch()
        verl_engine.run(engine, *(x[rows] for x in batch), budget, calculate_entropy=False)

    for switch in verl.disable, verl.enable:
        run(switch, slice(2))
    off, on = seconds(lambda: run(verl.disable), lambda: run(verl.enable), repeats=repeats)
    return off / on


def through_transformers(config, made, budget, dtype, repeats):
    """Beside padded micro-batches of like lengths, with logits for trained tokens alone."""
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    batch = made.tensors()
    by_length = batch.mask.sum(1).argsort()

    def padded():
        for rows in by_length.split(PADDED_SAMPLES):
            width = int(batch.mask[rows].sum(1).max())
            ids, _, trained, advantage = (x[rows, :width] for x in batch)
            # Padding on the right needs no mask.
            hidden = model.model(ids, use_cache=False).last_hidden_state
            logits = model.lm_head(hidden[trained.roll(-1, 1)]).float()
            log_probs = -F.cross_entropy(logits, ids[trained], reduction="none")
            token_loss(log_probs, None, advantage[trained]).sum().backward()

    def packed():
        fields = {"advantage": batch.advantage}
        transformers.backward(model, *batch[:3], token_loss, fields, max_tokens=budget)

    transformers.check(model)
    off, on = seconds(padded, packed, repeats=repeats)
    return off / on


def main():
    options = bench.arguments(__doc__).parse_args()
    config = bench.smol_config(options.layers)
    batches = {name: bench.workload(name, config, options) for name in options.workloads}
    header(f"seed {options.seed}", *batches, "Geometric mean")
    measures = {"verl's engine": through_verl, "transformers": through_transformers}
    for dtype in options.dtypes:
        for label, measure in measures.items():
            ratios = [
                measure(config, made, SIZES[name].budget, getattr(torch, dtype), options.repeats)
                for name, made in batches.items()
            ]
            ratios.append(statistics.geometric_mean(ratios))
            row(f"{label}, {dtype}", *(f"{ratio:.2f}x" for ratio in ratios))


if __name__ == "__main__":
    main()
