"""Every preset runs, with the tiny model and its other settings as near as two cores allow."""

import pytest

from rlpack.trainer import config
from tests.trainer.runs import train

SHRUNK = [
    "model.name=tiny",
    "ray.gpus=false",
    "ray.address=null",
    "model.dtype=bfloat16",  # as on a GPU
    "rollout.prompts=4",
    "rollout.max_new_tokens=8",
    "trainer.steps=2",
]
FEWER_WORKERS = {"two_nodes": ["parallel.dp=1", "parallel.tp=2", "rollout.workers=2"]}
PRESETS = sorted(file.stem for file in (config.CONFIGS / "preset").glob("*.yaml"))


@pytest.mark.parametrize("preset", [preset for preset in PRESETS if "tiny" not in preset])
def test_a_preset_trains_and_saves(tmp_path, preset):
    settings = [f"preset={preset}", *SHRUNK, *FEWER_WORKERS.get(preset, [])]
    metrics = train(tmp_path / "run", *settings)
    assert all(line["grad_norm"] > 0 and line["rollout_gap"] < 0.1 for line in metrics)
    assert (tmp_path / "run/checkpoints/step_2").is_dir()


@pytest.mark.parametrize(
    ("settings", "is_on"),
    [
        ("model.dtype=bfloat16", False),
        ("model.fp8=blockwise", True),
        ("rollout.quantization=mxfp4", True),
        ("model.fp8=blockwise algorithm.importance_sampling=false", False),
    ],
)
def test_the_correction_is_on_whenever_the_rollout_and_the_actor_differ(settings, is_on):
    assert config.load(settings.split()).algorithm.importance_sampling is is_on
