"""Whole jobs of verl's, with rlpack on and off. `make verl-job` runs them."""

import json
import os
import random
import subprocess
import sys

import pytest
import torch

from tests import reference as ref

pytestmark = pytest.mark.verl_job

STEPS = 3
PROMPTS = 6
# Thirty times verl's. Adam turns the rounding of a gradient near 0 into a tenth of this.
LEARNING_RATE = 3e-5


def save_prompts(path):
    import datasets

    rng = random.Random(0)
    head = "".join(rng.choices("0123456789", k=40))
    rows = [
        {
            "data_source": "digits",
            "prompt": [{"role": "user", "content": head + str(rng.randrange(10**30))}],
            "reward_model": {"ground_truth": ""},
            "extra_info": {"index": index},
        }
        for index in range(STEPS * PROMPTS)
    ]
    datasets.Dataset.from_list(rows).to_parquet(path)


def run_job(folder, model, engine, *changes):
    """The weights before and after each step, and each step's metrics."""
    from tests.verl_on_cpu import job, rollout, workers

    folder.mkdir()
    prompts = folder / "prompts.parquet"
    save_prompts(prompts)
    overrides = [
        *workers.overrides(model, engine),
        *changes,
        "algorithm.adv_estimator=grpo",
        f"data.train_files={prompts}",
        f"data.val_files={prompts}",
        f"data.train_batch_size={PROMPTS}",
        "data.shuffle=False",
        "data.dataloader_num_workers=0",
        f"actor_rollout_ref.actor.ppo_mini_batch_size={PROMPTS}",
        "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=128",
        f"actor_rollout_ref.actor.optim.lr={LEARNING_RATE}",
        "actor_rollout_ref.rollout.n=4",
        "actor_rollout_ref.rollout.agent.num_workers=1",
        f"reward.custom_reward_function.path={job.__file__}",
        "reward.custom_reward_function.name=reward",
        "reward.num_workers=1",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
        f"trainer.n_gpus_per_node={job.DP}",
        f"trainer.total_training_steps={STEPS}",
        f"trainer.default_local_dir={folder}",
        "trainer.val_before_train=False",
        "trainer.logger=[file]",
        f"hydra.run.dir={folder}",
    ]
    metrics = folder / "metrics.jsonl"
    variables = {rollout.WEIGHTS_FOLDER: str(folder), "VERL_FILE_LOGGER_PATH": str(metrics)}
    command = [sys.executable, "-m", job.__name__, *overrides]
    subprocess.run(command, env=os.environ | variables, check=True, timeout=900)
    weights = [torch.load(folder / f"{step}.pt") for step in range(STEPS + 1)]
    flat = [torch.cat([step[name].flatten() for name in sorted(step)]) for step in weights]
    return flat, [json.loads(line)["data"] for line in metrics.read_text().splitlines()]


@pytest.mark.parametrize("engine", ["fsdp", "fsdp2", "megatron"])
def test_a_job_learns_the_same_weights_from_fewer_rows(tmp_path, chat_model, engine):
    on = "actor_rollout_ref.model.external_lib=rlpack.integrations.verl.on"
    weights, metrics = run_job(tmp_path / "on", chat_model, engine, on)
    stock_weights, stock_metrics = run_job(tmp_path / "off", chat_model, engine)

    start = stock_weights[0]
    assert len(metrics) == STEPS
    for ours, theirs in zip(weights[1:], stock_weights[1:], strict=True):
        print(f"{engine}: the weights differ by at most {(ours - theirs).abs().max():.1e}")
        assert (ours - theirs).abs().max() < 1e-5
        assert (theirs - start).abs().median() > LEARNING_RATE / 4
        assert ref.relative(ours - start, theirs - start) < 1e-3
    for ours, theirs in zip(metrics, stock_metrics, strict=True):
        for name in "actor/grad_norm", "actor/entropy", "actor/pg_loss":
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4, abs=1e-6), name
        assert ours["actor/rlpack/fell_back"] == 0
        assert (
            ours["actor/rlpack/tokens"] / ours["actor/rlpack/rows"] > ours["rlpack/limit"] / 2 > 1
        )
