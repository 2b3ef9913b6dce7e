"""The actor's update, packing included, beside verl's on the same Megatron model."""

import argparse
import dataclasses
import random
import statistics

import torch
from megatron.core.transformer.module import Float16Module
from transformers import AutoConfig

from benchmarks import peers, workloads
from benchmarks.measure import header, peak_bytes, row, seconds
from rlpack import Actor, plan

GROUPS = {"gsm8k": 12, "few-shot": 8, "long-doc": 3, "long-cot": 1}


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--gsm8k", help="GSM8K's example_model_solutions.jsonl")
    parser.add_argument("--workloads", nargs="+", default=workloads.NAMES, choices=workloads.NAMES)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument(
        "--layers", type=int, default=4, help="of SmolLM2's 30; the vocabulary is cut in proportion"
    )
    parser.add_argument("--max-tokens", type=int, default=8192)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of groups")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    return parser


def smol_config(layers):
    shape = dict(
        hidden_size=576, intermediate_size=1536, num_attention_heads=9, num_key_value_heads=3
    )
    vocab = 49152 * layers // 30 // 64 * 64
    return AutoConfig.for_model(
        "llama", num_hidden_layers=layers, vocab_size=vocab, tie_word_embeddings=True, **shape
    )


def workload(name, config, options):
    count = max(1, round(GROUPS[name] * options.scale))
    return workloads.make(name, count, config.vocab_size, options.seed, options.gsm8k)


def random_actor(config, **options):
    actor = Actor(config, **options)
    for parameter in actor.parameters():
        if parameter.dim() > 1:
            torch.nn.init.normal_(parameter, std=0.02)
        parameter.grad = torch.zeros_like(parameter)
    return actor


def token_loss(log_probs, entropy, advantage):
    return -advantage * log_probs - 0.01 * entropy


class Baseline:
    """verl's planner, packer, full logits, log-prob and entropy."""

    def __init__(self, actor, batch, forward=None):
        self.actor, self.forward, self.plan = actor, forward or peers.forward(), peers.planner()[1]
        half = actor.options.dtype == torch.bfloat16
        self.model = Float16Module(actor.model.config, actor.model) if half else actor.model
        ids, mask, response, advantage = batch
        self.most_rows = 0
        lengths = mask.sum(1).tolist()
        self.ids, self.response, self.advantage = (
            x[mask].split(lengths) for x in (ids, response.roll(-1, 1), advantage.roll(-1, 1))
        )

    def __call__(self, backward=True):
        def jagged(samples):
            return torch.nested.as_nested_tensor(
                [self.ids[i] for i in samples], layout=torch.jagged
            )

        with torch.set_grad_enabled(backward):
            for samples in self.plan(jagged(range(len(self.ids))), self.actor.packing.max_tokens):
                log_probs, entropy = (x.values() for x in self.forward(self.model, jagged(samples)))
                self.most_rows = max(self.most_rows, len(log_probs))
                if backward:
                    response, advantage = (
                        torch.cat([x[i] for i in samples]) for x in (self.response, self.advantage)
                    )
                    (token_loss(log_probs, entropy, advantage) * response).sum().backward()


def update(actor, batch, share=True, skip=False):
    if skip:
        batch = [x[batch[3].any(1)] for x in batch]
    actor.packing = dataclasses.replace(actor.packing, share_prefix=share)
    actor.backward(*batch[:3], token_loss, {"advantage": batch[3]})
    actor.packing = dataclasses.replace(actor.packing, share_prefix=True)


def operation_ratio(actor, batch):
    """The baseline's multiply-adds over rlpack's, after an update."""
    layers = sum(p.numel() for p in actor.model.decoder.parameters())
    head = actor.config.vocab_size * actor.config.hidden_size
    unshared = plan(batch[1].sum(1), max_tokens=2**20, cost=actor.packing.cost).costs[0]
    return float(
        (layers * unshared + head * batch[1].sum())
        / (layers * actor.last_plan.costs[0] + head * batch[2].sum())
    )


def gradient_of(actor, call):
    """Run the call once for its peak memory and its gradient, which also warms it up."""
    actor.zero_grad(set_to_none=False)
    return peak_bytes(call), torch.cat([p.grad.flatten() for p in actor.parameters()]).double()


def compare(name, actor, batch, repeats):
    verl = Baseline(actor, batch)
    verl_peak, expected = gradient_of(actor, verl)
    peak, gradient = gradient_of(actor, lambda: update(actor, batch))
    operations, memory = operation_ratio(actor, batch), peak / verl_peak
    memory_a_row = memory * verl.most_rows / max(actor.last_plan.rows[0])

    def autograd():
        token_loss(*actor.log_probs(*batch[:3]), batch[3]).sum().backward()

    theirs, ours = seconds(verl, lambda: update(actor, batch), repeats=repeats)
    unshared, plain, their_forward, forward, skipping = seconds(
        lambda: update(actor, batch, share=False),
        autograd,
        lambda: verl(backward=False),
        torch.no_grad()(lambda: actor.log_probs(*batch[:3])),
        lambda: update(actor, batch, skip=True),
        repeats=1,
    )
    ratios = (
        theirs / ours,
        operations,
        theirs / unshared,
        unshared / ours,
        theirs / plain,
        their_forward / forward,
    )
    error = (gradient - expected).norm() / expected.norm()
    row(
        name,
        f"{theirs:.1f} s",
        *(f"{r:.2f}x" for r in ratios),
        f"{memory:.2f}",
        f"{memory_a_row:.2f}",
        f"{error:.0e}",
    )
    return ratios, (theirs + their_forward) / skipping


def main():
    options = arguments(__doc__).parse_args()
    config = smol_config(options.layers)
    print(f"seed {options.seed}, {options.layers} layers, vocabulary {config.vocab_size}")
    for dtype in options.dtypes:
        actor = random_actor(config, dtype=getattr(torch, dtype), max_tokens=options.max_tokens)
        columns = (
            "Speed-up",
            "Operations",
            "From the head",
            "From sharing",
            "Through autograd",
            "Forward only",
        )
        header(dtype, "verl", *columns, "Peak memory", "The same a row", "Gradient error")
        batches = {name: workload(name, config, options).tensors() for name in options.workloads}
        ratios, whole = zip(
            *(compare(*named[:1], actor, named[1], options.repeats) for named in batches.items()),
            strict=True,
        )
        row(
            "geometric mean",
            "",
            *(f"{statistics.geometric_mean(r):.2f}x" for r in zip(*ratios, strict=True)),
            *[""] * 3,
        )
        print(
            "\nWhole on-policy update with skipping, against verl's old log-prob pass and update:"
        )
        print(", ".join(f"{name} {ratio:.1f}x" for name, ratio in zip(batches, whole, strict=True)))


if __name__ == "__main__":
    main()
