"""rlpack on and off in verl's engine, and beside padded transformers. Needs `make frameworks`."""

import statistics

import torch
from megatron.core.transformer.module import Float16Module
from transformers import AutoModelForCausalLM

from benchmarks import actor as bench
from benchmarks import verl_engine
from benchmarks.measure import header, row, seconds
from rlpack.integrations import transformers, verl


def through_verl(config, batch, dtype, options):
    model = bench.random_actor(config, dtype=dtype).model
    engine = verl_engine.engine(
        Float16Module(model.config, model) if dtype == torch.bfloat16 else model
    )

    def run(switch, rows=slice(None)):
        switch()
        verl_engine.run(engine, *(x[rows] for x in batch), options.max_tokens)

    run(verl.disable, slice(2)), run(verl.enable, slice(2))
    off, on = seconds(lambda: run(verl.disable), lambda: run(verl.enable), repeats=options.repeats)
    return off / on


def through_transformers(config, workload, dtype, options):
    """TRL's layout: prompts padded left, responses right, and only response logits kept."""
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    order = sorted(range(len(workload.samples)), key=lambda i: workload.samples[i][0].tobytes())
    batches = []
    for rows in torch.tensor(order).split(8):
        prompts, responses = (
            [torch.from_numpy(workload.samples[i][part]) for i in rows] for part in (0, 1)
        )
        pad = torch.nn.utils.rnn.pad_sequence
        responses = pad(responses, True, -1)
        ids = torch.cat([pad(prompts, True, -1, "left"), responses], 1)
        batches.append(
            (
                ids.clamp(min=0),
                ids >= 0,
                responses.shape[1],
                torch.tensor(workload.advantages)[rows, None],
            )
        )

    def padded():
        for ids, mask, keep, advantage in batches:
            every = (
                model(ids, mask, use_cache=False, logits_to_keep=keep + 1)
                .logits[:, :-1]
                .float()
                .log_softmax(-1)
            )
            scores = every.gather(2, ids[:, -keep:, None])[..., 0], -(every.exp() * every).sum(-1)
            (bench.token_loss(*scores, advantage) * mask[:, -keep:]).sum().backward()

    def packed():
        for ids, mask, keep, advantage in batches:
            response = mask & (torch.arange(ids.shape[1]) >= ids.shape[1] - keep)
            bench.token_loss(
                *transformers.log_probs(model, ids, mask, response), advantage
            ).sum().backward()

    off, on = seconds(padded, packed, repeats=options.repeats)
    return off / on


if __name__ == "__main__":
    options = bench.arguments(__doc__).parse_args()
    config = bench.smol_config(options.layers)
    made = {name: bench.workload(name, config, options) for name in options.workloads}
    header(f"seed {options.seed}", *made, "Geometric mean")
    for name in options.dtypes:
        dtype = getattr(torch, name)
        for label, measure in {
            "verl's engine": lambda w: through_verl(config, w.tensors(), dtype, options),  # noqa: B023
            "transformers": lambda w: through_transformers(config, w, dtype, options),  # noqa: B023
        }.items():
            ratios = [measure(workload) for workload in made.values()]
            row(
                f"{label}, {name}",
                *(f"{r:.2f}x" for r in (*ratios, statistics.geometric_mean(ratios))),
            )
