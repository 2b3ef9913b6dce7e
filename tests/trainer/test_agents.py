"""Whole runs with episodes, the other algorithms and several rewards. On real Ray."""

import json
from statistics import fmean

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rlpack.cli.report import inspect
from tests.trainer.runs import Run, trace, train
from tests.trainer.test_train import assert_learned

slow = pytest.mark.slow

# Each turn is a sample of its own, since the template shows no earlier response.
FORGETTING = (
    "{% for message in messages if message.role != 'assistant' %}{{ message.content }}{% endfor %}"
)
ENVIRONMENT = """
import os, time, rlpack

class Counting(rlpack.Environment):
    opened = []

    def open(self, prompt, answer, row):
        self.opened.append(self)
        self.turns = 0

    def reply(self, response):
        if len(self.opened) > 2 * 8 and "HANG" in os.environ:
            time.sleep(600)
        self.turns += 1
        return "123" if len(response) % 2 else None

    def reward(self, response):
        return self.turns

async def length(completions, **columns):
    return [len(text) for text in completions]
"""


@slow
@pytest.mark.parametrize("seed", range(3))
def test_a_tiny_model_learns_to_call_a_tool(tmp_path, seed):
    settings = ["model.name=tiny_agent", "algorithm=grpo", f"seed={seed}"]
    metrics = train(tmp_path / "run", *settings)
    assert_learned(metrics)
    assert metrics[0]["turns"] < 1.3 and metrics[-1]["turns"] > 1.9


def test_a_hybrid_takes_steps_of_dapo(tmp_path):
    settings = ["model.name=tiny_hybrid", "algorithm=dapo", "trainer.steps=2"]
    for step in train(tmp_path / "run", *settings):
        assert step["grad_norm"] > 0
        assert step["rollout_gap"] < 1e-4


@slow
@pytest.mark.parametrize(
    "settings",
    [
        *(f"algorithm={name}" for name in ("dapo", "gspo", "dr_grpo", "cispo")),
        "model.name=tiny_hybrid",
        "algorithm=grpo rollout.top_k=8 rollout.top_p=0.95",
    ],
)
def test_it_learns_the_single_turn_task(tmp_path, settings):
    metrics = train(tmp_path / "run", *settings.split(), "algorithm.mini_batches=2")
    assert_learned(metrics)
    if "dapo" in settings:  # most groups are all right by the end
        assert metrics[-1]["groups_sampled"] > 32


def test_episodes_are_saved_shown_and_survive_a_hang(chat_models, tmp_path, monkeypatch):
    model = chat_models()
    (model / "chat_template.jinja").write_text(FORGETTING)
    (tmp_path / "mine.py").write_text(ENVIRONMENT)
    (tmp_path / "prompts.csv").write_text("prompt\n" + "\n".join(f"{n}0" * 20 for n in range(1, 9)))
    settings = [
        f"model.name={model}",
        f"data.path={tmp_path}/prompts.csv",
        f"rollout.environment={tmp_path}/mine.py:Counting",
        f"reward.functions=[{tmp_path}/mine.py:length]",
        "reward.weights=[0.5]",
        "reward.timeout_seconds=2",
        "rollout.stop=['1','2','3']",
        "rollout.prompts=2",
        "rollout.max_turns=3",
        "rollout.max_new_tokens=20",
        "trainer.steps=4",
        "trainer.rollouts_mib=0.02",
    ]
    monkeypatch.setenv("HANG", "1")
    with Run(tmp_path / "run", *settings) as run:
        before = run.finish(code=1)
    assert "reply took over 2 s" in run.log.read_text()
    assert (run.folder / "checkpoints/step_2").is_dir()
    monkeypatch.delenv("HANG")
    metrics = train(run.folder, *settings)
    assert trace(metrics[:2]) == trace(before)

    for line in metrics:
        assert line["reward_mean"] == pytest.approx(
            line["reward/environment"] + line["reward/length"] / 2
        )
        assert line["rollout_gap"] < 1e-4 and line["shared_share"] > 0.5
    files = list((run.folder / "rollouts").iterdir())
    assert 0 < len(files) < 4 and sum(file.stat().st_size for file in files) <= 0.02 * 2**20
    records = list(map(json.loads, (run.folder / "rollouts/step_4.jsonl").read_text().splitlines()))
    episodes = [record for record in records if "turns" in record]
    assert len(records) == 8 * metrics[-1]["turns"] > 8
    assert fmean(episode["truncated"] for episode in episodes) == metrics[-1]["truncated_share"]

    report = inspect(run.folder, picture=tmp_path / "packing.png")
    assert f"step_4: 8 episodes, mean reward {metrics[-1]['reward_mean']:.3f}" in report
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    text = events.Tensors("episodes/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert "assistant: " in text and all(line.startswith("    ") for line in text.splitlines())
