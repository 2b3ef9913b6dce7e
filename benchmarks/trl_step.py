"""An optimizer step of TRL's GRPO trainer and of rlpack's. Needs `make frameworks`."""

import os
import statistics
import tempfile
from functools import partial
from unittest import mock

import torch
import trl
from datasets import Dataset
from transformers.trainer_callback import PrinterCallback

from benchmarks import actor as bench
from benchmarks import workloads
from benchmarks.measure import header, row, seconds
from rlpack.integrations import trl as ours

MICRO_BATCH = 8
ACCUMULATION = 16
SAMPLES = MICRO_BATCH * ACCUMULATION
GENERATIONS = {"long-doc": 8, "long-cot": 16}  # 4 in the others
TURNS_GROUPS = 6  # which have more than enough turns


def trainer_for(kind, folder, output, samples, generations, dtype):
    """A trainer on TRL's defaults, whose rollout is these samples."""
    starts = [int(sample.trained.argmax()) for sample in samples]
    pairs = list(zip(samples, starts, strict=True))

    def rollout(prompts, trainer):
        return {
            "prompt_ids": [sample.ids[:start].tolist() for sample, start in pairs],
            "completion_ids": [sample.ids[start:].tolist() for sample, start in pairs],
            "env_mask": [sample.trained[start:].astype(int).tolist() for sample, start in pairs],
            "logprobs": None,
        }

    def reward(completions, **_):
        return [sample.advantage + place % 2 for place, sample in enumerate(samples)]

    settings = trl.GRPOConfig(
        output,
        max_steps=1,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=len(samples) // MICRO_BATCH,
        num_generations=generations,
        bf16=dtype == "bfloat16",
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    prompts = Dataset.from_dict({"prompt": ["unused"] * (len(samples) // generations)})
    trainer = kind(folder, reward, settings, prompts, rollout_func=rollout)
    trainer.remove_callback(PrinterCallback)
    return trainer


def compare(folder, samples, generations, dtype, repeats):
    """TRL's time, rlpack's, and the relative difference of their first gradients."""
    gradients = []

    def record(model, *args, **kwargs):
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters()]))

    with tempfile.TemporaryDirectory() as output:
        trainers = [
            trainer_for(kind, folder, output, samples, generations, dtype)
            for kind in (trl.GRPOTrainer, ours.GRPOTrainer)
        ]
        for trainer in trainers:
            trainer.create_optimizer().register_step_pre_hook(partial(record, trainer.model))
        times = seconds(*(trainer.train for trainer in trainers), repeats=repeats)
    return *times, (gradients[1] - gradients[0]).norm() / gradients[0].norm()


def main():
    parser = bench.arguments(__doc__)
    parser.set_defaults(dtypes=["bfloat16"])
    options = parser.parse_args()
    config = bench.smol_config(options.layers)
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"  # about `rollout_func`
    print(f"seed {options.seed}, {options.layers} layers")
    # On a GPU TRL's head scores only completions. On a CPU it would score prompts and padding too.
    as_on_a_gpu = mock.patch("trl.trainer.utils._use_triton", lambda device: True)
    with bench.saved_model(config) as folder, as_on_a_gpu:
        for dtype in options.dtypes:
            warm_up = workloads.make("gsm8k", 2, config.vocab_size, seed=0).samples
            compare(folder, warm_up, 4, dtype, repeats=1)
            header(dtype, "TRL", "Step", "Limit", "Gradient error")
            ratios = []
            for name in options.workloads:
                generations = GENERATIONS.get(name, 4)
                groups = TURNS_GROUPS if name == "turns" else SAMPLES // generations
                made = bench.workload(name, config, options, groups)
                made.samples = sorted(made.samples, key=lambda sample: sample.group)[:SAMPLES]
                stock, packed, error = compare(
                    folder, made.samples, generations, dtype, options.repeats
                )
                ratios.append(stock / packed)
                speed_up = f"{ratios[-1]:.2f}x"
                row(name, f"{stock:.1f} s", speed_up, f"{made.limit():.2f}", f"{error:.0e}")
            row("geometric mean", "", f"{statistics.geometric_mean(ratios):.2f}x", "", "")


if __name__ == "__main__":
    main()
