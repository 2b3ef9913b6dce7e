"""Whole runs, on real Ray."""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlpack import cli
from rlpack.trainer import cluster
from tests.trainer.runs import Run, survivors, trace, train, workers

slow = pytest.mark.slow
FP8 = "model.fp8=blockwise"


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    return train(tmp_path_factory.mktemp("straight") / "run", "trainer.steps=6")


def assert_learned(metrics):
    assert (
        metrics[0]["reward_mean"] <= 0.3
        and fmean(row["reward_mean"] for row in metrics[-3:]) >= 0.8
    )


def test_ppo_learns_on_loopback_and_its_export_answers(tmp_path):
    with Run(tmp_path / "run", "data.holdout=64") as run:
        run.until(lambda: run.metrics)
        family = run.family()
        sockets = [c for process in family for c in process.net_connections("inet")]
        metrics = run.finish()
    assert_learned(metrics)
    assert metrics[0]["eval_reward_before"] <= 0.3 and metrics[-1]["eval_reward"] >= 0.8
    addresses = {address.ip for c in sockets for address in (c.laddr, c.raddr) if address}
    assert (
        addresses
        and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        and not survivors(family)
    )
    assert (run.folder / "progress.png").stat().st_size and any(
        (run.folder / "tensorboard").iterdir()
    )

    cli.main(["export", str(run.folder), str(tmp_path / "model")])
    model, tokenizer = (
        kind.from_pretrained(tmp_path / "model") for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    logits = model(torch.tensor(tokenizer([f"52{d}" for d in range(10)]).input_ids)).logits
    assert model.dtype == torch.float32 and (logits[:, -1].argmax(1) == torch.arange(10)).sum() >= 8


@slow
@pytest.mark.parametrize(
    "settings",
    [
        f"algorithm=grpo {FP8} packing.layout=bshd rollout.quantization=fp8_block",
        FP8,
        f"{FP8} packing.layout=bshd",
        f"{FP8} parallel.tp=2",
        f"{FP8} parallel.tp=2 packing.layout=bshd",
        "rollout.quantization=fp8_block",
    ],
)
def test_it_learns_in_fp8(tmp_path, straight, settings):
    assert_learned(metrics := train(tmp_path / "run", *settings.split()))
    assert metrics[0]["rollout_gap"] > 100 * straight[0]["rollout_gap"]
    if "quantization" in settings:
        assert metrics[0]["sync_bytes"] < 0.3 * straight[0]["sync_bytes"]
    else:
        assert metrics[0]["grad_norm"] == pytest.approx(straight[0]["grad_norm"], rel=0.15)


@slow
@pytest.mark.parametrize("layout", ["thd", "bshd"])
@pytest.mark.parametrize("seed", range(5))
def test_it_learns_from_any_seed(tmp_path, seed, layout):
    assert_learned(train(tmp_path / "run", f"seed={seed}", f"packing.layout={layout}"))


@pytest.mark.parametrize(
    "settings",
    [
        "parallel.tp=2 packing.layout=bshd",
        "parallel.pp=2 packing.max_tokens=256 rollout.workers=1",
        pytest.param("parallel.cp=2 algorithm.skip=false", marks=slow),
        *(pytest.param(f"parallel.{axis}=2", marks=slow) for axis in ("dp", "tp", "pp", "cp")),
    ],
)
def test_the_layout_changes_neither_rollouts_nor_gradient(tmp_path, straight, settings):
    assert trace(train(tmp_path / "run", "trainer.steps=2", *settings.split())) == pytest.approx(
        trace(straight[:2]), rel=1e-4
    )


def test_a_worker_receives_only_its_share_and_an_objective_is_one_file(tmp_path):
    gspo = Path(__file__).parents[2] / "examples/gspo.py"
    settings = ["algorithm=grpo", f"algorithm.objective={gspo}:Gspo", "algorithm.mini_batches=2"]
    one, two = (
        train(tmp_path / f"dp{dp}", *settings, "trainer.steps=2", f"parallel.dp={dp}")
        for dp in (1, 2)
    )
    assert trace(two) == pytest.approx(trace(one), rel=1e-4) and one[0]["grad_norm"] > 0
    assert two[0]["sample_ratio"] == pytest.approx(one[0]["sample_ratio"], rel=1e-4)
    assert two[0]["batch_bytes"] / one[0]["batch_bytes"] == pytest.approx(0.5, abs=0.02)


def test_one_seed_gives_the_rewards_and_gradient_norms_of_the_first_release(straight):
    expected = [1, 0.0833333, 2.7890625, 1.0056252, 2, 0.0859375, 2.7421875, 0.8753635]
    assert trace(straight[:2]) == pytest.approx(expected, rel=1e-4)


def test_skipping_leaves_the_update_unchanged(tmp_path):
    settings = [
        "algorithm=grpo",
        "algorithm.entropy_coef=0",
        "algorithm.mini_batches=2",
        "trainer.steps=3",
    ]
    skipping, whole = (
        train(tmp_path / skip, *settings, f"algorithm.skip={skip}") for skip in ("true", "false")
    )
    assert skipping[0]["skipped_share"] > 0.1 and whole[0]["skipped_share"] == 0
    assert trace(skipping) == pytest.approx(trace(whole), rel=1e-4)


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=slow)])
def test_a_stopped_run_is_saved_and_resumes_on_another_layout(tmp_path, straight, number):
    with Run(tmp_path / "run") as run:
        run.until(lambda: run.metrics)
        run.signal_group(number)
        family = run.family()
        done = len(run.finish())
    assert done < 6 and (run.folder / f"checkpoints/step_{done}").is_dir() and not survivors(family)
    assert trace(train(run.folder, "trainer.steps=6", "parallel.dp=2")) == pytest.approx(
        trace(straight), rel=1e-4
    )

    before = {path: path.read_bytes() for path in run.folder.rglob("*.json*")}
    train(run.folder, "seed=1", code=1)
    assert "belongs to another run: seed was 0, not 1" in run.log.read_text()
    assert before == {path: path.read_bytes() for path in run.folder.rglob("*.json*")}


@pytest.mark.parametrize("format", ["format_1", "format_2"])
def test_a_stored_run_resumes(tmp_path, format):
    """Each stopped at step 2, and straight.jsonl is from one that did not. Never rewrite them."""
    here = Path(__file__).parent
    shutil.copytree(here / "format_1", tmp_path, dirs_exist_ok=True, ignore=lambda *_: ["run"])
    shutil.copytree(here / format / "run", tmp_path / "run")
    expected = [json.loads(line) for line in (tmp_path / "straight.jsonl").read_text().splitlines()]
    metrics = train(tmp_path / "run", "--config", "settings.yaml", "trainer.steps=4", cwd=tmp_path)
    assert "resuming after step 2" in (tmp_path / "run.log").read_text()
    for row, stored in zip(metrics, expected, strict=True):
        assert trace([row]) == pytest.approx(trace([stored]), rel=1e-4)
        assert row["critic_grad_norm"] == pytest.approx(stored["critic_grad_norm"], rel=1e-4)


def test_two_nodes_survive_the_loss_of_a_worker(tmp_path, straight):
    with cluster.connect(None, slots=1) as head:
        address = head.address_info["gcs_address"]
        with cluster.private_environment():
            from ray._private.node import Node
            from ray._private.parameter import RayParams

            ports = dict(min_worker_port=0, max_worker_port=0)
            node = Node(
                RayParams(gcs_address=address, node_ip_address="127.0.0.1", num_cpus=1, **ports),
                head=False,
            )
        try:
            settings = (
                f"ray.address={address}",
                "parallel.dp=2",
                "trainer.steps=6",
                "trainer.save_every=2",
            )
            with Run(tmp_path / "run", *settings) as run:
                run.until(lambda: len(run.metrics) >= 3)
                (victim,) = workers(
                    psutil.Process(node.all_processes["raylet"][0].process.pid).children(
                        recursive=True
                    )
                )
                victim.kill()
                assert trace(run.finish()) == pytest.approx(trace(straight), rel=1e-4)
            assert "restarting after step" in run.log.read_text()
        finally:
            node.kill_all_processes(check_alive=False, allow_graceful=True)


@slow
def test_a_stuck_collective_ends_in_an_error(tmp_path):
    with Run(
        tmp_path / "run", "parallel.tp=2", "trainer.timeout_seconds=15", "trainer.max_restarts=0"
    ) as run:
        run.until(lambda: run.metrics)
        workers(family := run.family())[-1].suspend()
        run.finish(code=1)
    assert "The same command resumes after step 0" in run.log.read_text() and not survivors(family)


def test_a_wheel_built_from_git_trains_outside_the_checkout(tmp_path):
    root, site, git = Path(__file__).parents[2], tmp_path / "site", ["git", "-C", tmp_path]
    for command in (
        [
            "cp",
            "-r",
            *(root / n for n in ("rlpack", "pyproject.toml", "README.md", "LICENSE", ".gitignore")),
            tmp_path,
        ],
        [*git, "init", "-q"],
        [*git, "add", "."],
        [
            *git,
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            "commit",
            "-qm",
            "Copy",
        ],
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-deps",
            "--target",
            site,
            f"git+{tmp_path.as_uri()}",
        ],
    ):
        subprocess.run(command, check=True)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/mine.py").write_text(
        "import rlpack\ndef where(*_): return '/site/' in rlpack.__file__"
    )
    settings = (
        "trainer.steps=1",
        "algorithm=grpo",
        "algorithm.entropy_coef=0",
        "reward.function=mine.py:where",
    )
    (row,) = train(
        tmp_path / "run",
        *settings,
        cwd=tmp_path / "elsewhere",
        env=os.environ | {"PYTHONPATH": str(site)},
    )
    assert (row["reward_mean"], row["skipped_share"], row["grad_norm"]) == (1, 1, 0)


@slow
def test_twenty_kills_lose_no_finished_checkpoint(tmp_path, straight):
    folder, rng, saved, during_a_save = tmp_path / "run", random.Random(0), 0, 0
    for kill in range(20):
        with Run(folder, "trainer.steps=1000", "trainer.save_every=1") as run:
            run.until(lambda: "step/s" in (text := run.log.read_text()) or "s/step" in text)
            family, stale = run.family(), set(folder.glob("checkpoints/partial_*"))
            writers = workers(family)
            if kill % 2:
                run.until(lambda stale=stale: set(folder.glob("checkpoints/partial_*_*")) - stale)
            else:
                run.until((folder / f"checkpoints/step_{saved + 1}").is_dir)
                time.sleep(rng.random() * 1.5)
        assert not survivors(writers)
        for process in family:  # after a SIGKILL, Ray's agents take a minute to notice
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        during_a_save += any(folder.glob("checkpoints/partial_*"))
        latest = max((int(path.name[5:]) for path in folder.glob("checkpoints/step_*")), default=0)
        assert latest >= saved
        saved = latest
    metrics = train(folder, f"trainer.steps={max(saved + 1, 6)}")
    assert (
        saved >= 10
        and during_a_save >= 5
        and [row["step"] for row in metrics] == list(range(1, len(metrics) + 1))
    )
    assert trace(metrics[:6]) == pytest.approx(trace(straight), rel=1e-4)


@slow
def test_memory_stays_flat(tmp_path):
    with Run(
        tmp_path / "run", "trainer.steps=320", "trainer.save_every=20", "rollout.prompts=8"
    ) as run:
        sizes = []
        for step in 50, 310:  # each between two saves
            run.until(lambda step=step: len(run.metrics) >= step)
            used = [p.memory_info() for p in (psutil.Process(run.process.pid), *run.family())]
            sizes.append(sum(memory.rss - memory.shared for memory in used))
        run.finish()
    assert sizes[1] < 1.08 * sizes[0]  # the worker's heap wanders by about 30 MB
