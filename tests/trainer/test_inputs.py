"""Settings, which are read before a worker starts."""

import subprocess
import sys

import pytest

from rlpack.trainer import config
from rlpack.trainer.setup import Setup


@pytest.mark.parametrize(
    "text", ["~/données (1).jsonl", "2024_01", "a,b=c", "it's", "C:\\runs\\", "1e3"]
)
def test_text_settings_stay_as_typed(text):
    assert config.load([f"trainer.output_dir={text}"]).trainer.output_dir == text


def test_an_algorithm_chosen_by_name_has_its_own_defaults(tmp_path):
    (tmp_path / "a.yaml").write_text("algorithm: {name: grpo, clip: 0.3}")
    expected = config.load(["algorithm=grpo", "algorithm.clip=0.3"])
    assert (
        config.load([], tmp_path / "a.yaml")
        == config.load(["algorithm.name=grpo", "algorithm.clip=0.3"])
        == expected
    )
    assert config.load(["algorithm=ppo"], tmp_path / "a.yaml") == config.load(
        ["algorithm.clip=0.3"]
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("trainer.stepz=3", "stepz"),
        ("+trainer.stepz=3", "stepz"),
        ("trainer.steps=many", "trainer.steps"),
        ("trainer.steps=0", "trainer.steps=0 must be between"),
        ("optim.lr=nan", "optim.lr=nan"),
        ("algorithm=dpo", "dpo"),
        ("packing.layout=sbhd", "packing.layout=sbhd is not one of thd, bshd"),
        ("algorithm=grpo rollout.group=1", "rollout.group"),
        ("data.path=a.csv", "set model.name"),
        ("parallel.tp=3", "tp=3 does not divide"),
        ("parallel.pp=4", "pp=4 does not divide"),
        ("parallel.ep=2", "dense"),
        ("packing.max_tokens=10", "max_tokens=16 would fit"),
        ("model.fp8=mxfp8", "mxfp8"),
        (
            "model.head_chunks.boundaries=[1,2] model.head_chunks.chunks=[1]",
            "model.head_chunks: .* equal length",
        ),
        ("reward.function=nowhere:f", "nowhere"),
    ],
)
def test_a_bad_setting_is_refused_before_ray_starts(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        Setup(config.load(settings.split()), tmp_path)


def test_presets_files_and_overrides_take_effect_in_that_order(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "algorithm: grpo\npreset: one_gpu\nrollout: {group: 3, prompts: 5}\noptim: {lr: 1e-4}"
    )
    loaded = config.load(["rollout.prompts=7"], tmp_path / "a.yaml")
    assert (loaded.algorithm.name, loaded.optim.lr, loaded.model.recompute) == ("grpo", 1e-4, True)
    assert (loaded.rollout.group, loaded.rollout.prompts) == (3, 7)
    assert config.load(["model.name=x"]).optim.lr < config.load().optim.lr
    cluster = config.load(["preset=two_nodes"])
    assert (
        config.rank_count(cluster) + cluster.rollout.workers == 16
        and cluster.algorithm.importance_sampling
    )


def test_held_out_prompts_are_never_trained_on(tmp_path):
    setup = Setup(config.load(["data.holdout=200"]), tmp_path)
    held_out = {e.prompt for e, _ in setup.held_out}
    assert len(held_out) == 200 and not held_out & {e.prompt for e, _ in setup.prompts.items}


def test_help_loads_nothing_heavy():
    code = "import sys, rlpack.cli; rlpack.cli._parser().print_help()\n"
    code += "assert 'torch' not in sys.modules"
    assert (
        "inspect"
        in subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, check=True
        ).stdout
    )
