"""The actor's update, planning and packing included, beside its peers on the same model."""

import argparse
import contextlib
import dataclasses
import random
import statistics
import tempfile
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import workloads
from benchmarks.baselines import PrefixGrouped, Verl, token_loss
from benchmarks.measure import header, row, seconds
from rlpack import Actor
from rlpack.actor import last_layer
from rlpack.ops.patching import replaced

SMOL_LAYERS = 30
SMOL_VOCABULARY = 49152


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--gsm8k", help="GSM8K's example_model_solutions.jsonl")
    parser.add_argument("--tau-bench", help="tau-bench's gpt-4o-airline.json")
    parser.add_argument("--workloads", nargs="+", default=workloads.NAMES, choices=workloads.NAMES)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument(
        "--layers", type=int, default=2, help="of SmolLM2's 30; the vocabulary is cut in proportion"
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of groups")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    return parser


def smol_config(layers):
    return AutoConfig.for_model(
        "llama",
        num_hidden_layers=layers,
        vocab_size=SMOL_VOCABULARY * layers // SMOL_LAYERS // 64 * 64,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )


@contextlib.contextmanager
def saved_model(config):
    """A folder with a random model and SmolLM2's tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        AutoTokenizer.from_pretrained(workloads.SMOL).save_pretrained(folder)
        yield folder


def workload(name, config, options, groups=None):
    count = max(1, round((groups or workloads.SIZES[name].groups) * options.scale))
    files = options.gsm8k, options.tau_bench
    return workloads.make(name, count, config.vocab_size, options.seed, *files)


def random_actor(config, **options):
    actor = Actor(config, **options)
    for parameter in actor.parameters():
        if parameter.dim() > 1:
            torch.nn.init.normal_(parameter, std=0.02)
        parameter.grad = torch.zeros_like(parameter)
    return actor


def set_budget(actor, max_tokens):
    actor.packing = dataclasses.replace(actor.packing, max_tokens=max_tokens)


def update(actor, batch):
    actor.backward(*batch[:3], token_loss, {"advantage": batch.advantage})


@torch.no_grad()
def old_log_probs(actor, batch):
    actor.log_probs(*batch[:3])


def whole_last_layer():
    """Turn off the saving in the last layer, which a shallow model would overstate."""
    return replaced(last_layer, "LARGEST_SHARE", 0)


def with_gradient(actor, call, gradients):
    """`call` from a gradient of zero, which it then adds to `gradients`."""

    def run():
        actor.zero_grad(set_to_none=False)
        call()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in actor.parameters()]))

    return run


def warm_up(actor):
    """verl compiles its entropy, once for a first shape and once for any."""
    for seed in 0, 1:
        made = workloads.make("gsm8k", 1, actor.config.vocab_size, seed)
        for fused in False, True:
            verl = Verl(actor, made.tensors(), fused)
            verl.update()
            verl.old_log_probs()
        PrefixGrouped(actor, made).update()


def compare(name, actor, made, repeats):
    """Print a workload's row, and return its speed-ups for the update and the step."""
    batch = made.tensors()
    set_budget(actor, max(workloads.SIZES[name].budget, int(made.lengths.max())))
    settings = [Verl(actor, batch, fused=False), Verl(actor, batch, fused=True)]
    updates = [partial(update, actor, batch), *(verl.update for verl in settings)]
    updates.append(PrefixGrouped(actor, made).update)
    gradients = []
    updates = [with_gradient(actor, call, gradients) for call in updates]
    our_update, *peer_times = seconds(*updates, repeats=repeats)
    ours, *peers = gradients[: len(updates)]
    error = max((ours - theirs).float().norm() / theirs.float().norm() for theirs in peers)

    forwards = [partial(old_log_probs, actor, batch), *(verl.old_log_probs for verl in settings)]
    our_forward, *verl_forwards = seconds(*forwards, repeats=repeats)
    verl_updates = peer_times[: len(settings)]
    speed_up = min(verl_updates) / our_update
    verl_step = min(map(sum, zip(verl_updates, verl_forwards, strict=True)))
    step_speed_up = verl_step / (our_update + our_forward)
    row(
        name,
        f"{our_update:.2f} s",
        f"{speed_up:.2f}x",
        f"{step_speed_up:.2f}x",
        f"{made.limit():.2f}",
        f"{speed_up / made.limit():.0%}",
        *(f"{elapsed / our_update:.2f}x" for elapsed in peer_times),
        f"{error:.0e}",
    )
    return speed_up, step_speed_up


def main():
    options = arguments(__doc__).parse_args()
    config = smol_config(options.layers)
    print(f"seed {options.seed}, {options.layers} layers, vocabulary {config.vocab_size}")
    columns = ["rlpack", "Update", "Step", "Limit", "Share of it"]
    peer_columns = ["verl, full logits", "verl, fused head", "prefix-grouper", "Gradient error"]
    for dtype in options.dtypes:
        actor = random_actor(config, dtype=getattr(torch, dtype), max_tokens=8192)
        warm_up(actor)
        header(dtype, *columns, *peer_columns)
        with whole_last_layer():
            ratios = [
                compare(name, actor, workload(name, config, options), options.repeats)
                for name in options.workloads
            ]
        means = [statistics.geometric_mean(column) for column in zip(*ratios, strict=True)]
        row("geometric mean", "", *(f"{mean:.2f}x" for mean in means), *[""] * 6)


if __name__ == "__main__":
    main()
