"""The functions and commands that no other benchmark covers, at a usual size and ten times it."""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import rlpack
from benchmarks import actor as bench
from benchmarks import workloads
from benchmarks.measure import header, row, seconds
from rlpack.actor.checkpoint.saving import save
from rlpack.data.prompts import read_examples


def command(*words):
    return lambda: subprocess.run(
        [sys.executable, *map(str, words)], check=True, capture_output=True
    )


def rollout_line(sample):
    prompt = sample.ids[~sample.trained].tolist()
    response = sample.ids[sample.trained].tolist()
    return json.dumps({"prompt_ids": prompt, "response_ids": response}) + "\n"


def save_and_remove(actor):
    """Files that stay, or are replaced, would time the disk's write-back of earlier saves."""
    with tempfile.TemporaryDirectory() as folder:
        actor.save_pretrained(folder)


def calls(scale, folder):
    made = workloads.make("gsm8k", 64 * scale, 1000, seed=scale)
    ids, mask, _, advantage = made.tensors()
    packed, weight = rlpack.preprocess_thd(ids, mask), torch.randn(1024 * scale, 2048)
    hidden, labels = torch.randn(256 * scale, 576), torch.randint(1024, (256 * scale,))
    head, quantized = torch.randn(49152, 576), rlpack.quant.quantize(weight, "nvfp4")
    file = folder / "rollouts.jsonl"
    file.write_text("".join(rollout_line(sample) for sample in made.samples))
    (prompts := folder / "prompts.jsonl").write_text(
        '{"question": "What is 2 + 2?", "answer": "4"}\n' * 10000 * scale
    )
    small, deep = (bench.random_actor(bench.smol_config(layers)) for layers in (1, scale))
    few = workloads.Tensors(*(x[: 8 * scale] for x in made.tensors()))
    critic, optimizer = rlpack.Critic(small.config), rlpack.Optimizer(deep, lr=0.0)
    critic.load_weights(
        {name: weight for bucket in small.export() for name, weight in bucket.items()}
    )
    deep.save_pretrained(folder / "model")
    three_layers = bench.smol_config(3 * scale)
    return {
        "preprocess_thd, 256 samples": lambda: rlpack.preprocess_thd(ids, mask),
        "preprocess_thd with sharing": lambda: rlpack.preprocess_thd(ids, mask, share_prefix=True),
        "preprocess_bshd": lambda: rlpack.preprocess_bshd(ids, mask),
        "pack and unpack": lambda: packed.unpack(packed.pack(advantage)),
        "assert_round_trip": lambda: rlpack.assert_round_trip(ids, mask),
        "prefix_tree and plan, dp 8": lambda: rlpack.plan(rlpack.prefix_tree(ids, mask), dp=8),
        "plan, BSHD": lambda: rlpack.plan(mask.sum(1), layout="bshd"),
        "token_log_probs, 256 rows": lambda: rlpack.token_log_probs(hidden, head, labels),
        "quantize, 2M weights": lambda: rlpack.quant.quantize(weight, "nvfp4"),
        "dequantize": quantized.dequantize,
        "Actor.log_probs, 8 samples": torch.no_grad()(lambda: small.log_probs(*few[:3])),
        "Actor.backward": lambda: bench.update(small, few),
        "actor_forward": lambda: rlpack.actor_forward(
            small.model, rlpack.preprocess_thd(*few[:2]), few[2]
        ),
        "Critic.values": torch.no_grad()(lambda: critic.values(*few[:3])),
        "Optimizer.step, 1 layer": optimizer.step,
        "save_pretrained, 3 layers": partial(save_and_remove, bench.random_actor(three_layers)),
        "from_pretrained": lambda: rlpack.Actor.from_pretrained(folder / "model"),
        "checkpoint": lambda: save(Path(tempfile.mkdtemp(dir=folder)), deep, optimizer),
        "reading 10,000 prompts": lambda: read_examples(prompts),
        "rlpack inspect, 256 samples": command(
            "-m", "rlpack", "inspect", file, "--picture", folder / "a.png"
        ),
    }


if __name__ == "__main__":
    header("Call, at its usual size", "Usual", "Ten times", "Growth")
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        usual, large = calls(1, Path(first)), calls(10, Path(second))
        for name in usual:
            a, b = seconds(usual[name], large[name], repeats=2)
            row(name, f"{a * 1e3:,.1f} ms", f"{b * 1e3:,.1f} ms", f"{b / a:.1f}x")
    lines = ["import torch, time", "start = time.time()", "import rlpack", "rlpack.preprocess_thd"]
    import_seconds = float(
        command("-c", "; ".join([*lines, "print(time.time() - start)"]))().stdout
    )
    print(f"\nimport rlpack and its packing, after torch: {import_seconds * 1e3:.0f} ms")
    print(f"rlpack --help: {seconds(command('-m', 'rlpack', '--help'))[0] * 1e3:.0f} ms")
