"""Which folder a command gets, and what it notices there. No worker starts."""

import contextlib
import json
import os
import resource
import shutil
import signal
from datetime import datetime
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from rlpack import Actor, Optimizer, cli
from rlpack.actor.checkpoint.saving import save
from rlpack.errors import CheckpointError, RunFolderError
from rlpack.trainer import config, setup
from rlpack.trainer.claim import claim_folder
from rlpack.trainer.folder import RunFolder
from rlpack.trainer.report import Report
from tests import ranks
from tests.actor.test_checkpoint import FORMAT_1, truncate, zeros_inside

COMMAND = [
    "algorithm=grpo",
    "model.name=model",
    "data.path=prompts.jsonl",
    "reward.function=mine.py:reward",
]
DATED_TEMPLATE = "{{ strftime_now('%d') }}{{ messages[0].content }}"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory with a model, prompts and a reward function."""
    shutil.copytree(FORMAT_1 / "model", tmp_path / "model")
    shutil.copy(FORMAT_1 / "prompts.jsonl", tmp_path)
    (tmp_path / "mine.py").write_text("def reward(prompt, response, answer): return 1")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@contextlib.contextmanager
def claimed(*settings, file=None):
    made = setup.Setup(config.load(settings, file), Path("scratch"))
    with claim_folder(made) as folder:
        yield folder, made


def save_step(folder, step, dtype=torch.float32):
    actor = Actor.from_pretrained("model", dtype=dtype)
    optimizer = Optimizer(actor, lr=1e-6)
    actor.backward(torch.arange(8)[None], None, None, lambda log_probs, entropy: -log_probs)
    optimizer.step()
    folder.save(step, lambda partial: save(partial / "actor", actor, optimizer), keep=2)
    return actor


def run_to(step, *settings):
    """The folder of a command, after it has got that far."""
    with claimed(*COMMAND, *settings) as (folder, _):
        if step not in folder.steps():
            save_step(folder, step)
    return folder


def test_a_path_spelt_another_way_or_moved_finds_the_same_folder(project):
    first = run_to(1).path
    for spelling in "model/", "./model", str(project / "model"):
        assert run_to(1, f"model.name={spelling}").path == first
    assert run_to(1, "reward.function=./mine.py:reward").path == first
    Path("prompts.jsonl").rename("moved.jsonl")
    assert run_to(1, "data.path=moved.jsonl").path == first


def test_other_settings_or_other_data_get_another_folder(project):
    Path("other.jsonl").write_text('{"prompt": "12", "answer": "2"}')
    changes = [
        (),
        ("seed=1",),
        ("packing.layout=bshd",),
        ("data.path=other.jsonl",),
        ("data.holdout=1",),
    ]
    assert len({run_to(1, *change).path for change in changes}) == len(changes)


def edit_reward():
    Path("mine.py").write_text("def reward(prompt, response, answer): return 2.0")


def edit_weights():
    weights = load_file("model/model.safetensors")
    save_file({name: 2 * weight for name, weight in weights.items()}, "model/model.safetensors")


def edit_template():
    Path("model/chat_template.jinja").write_text("1{{ messages[0].content }}")


def edit_data():
    Path("prompts.jsonl").write_text('{"prompt": "12", "answer": "2"}')


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (edit_reward, "the reward function"),
        (edit_weights, "the model's weights"),
        (edit_template, "the model's config or tokenizer"),
        (edit_data, "the data"),
    ],
)
def test_a_changed_input_stops_the_same_command_until_it_is_accepted(project, edit, named):
    first = run_to(1).path
    edit()
    with pytest.raises(RunFolderError, match=rf"began: {named} .*trainer\.accept_changes=true"):
        run_to(1)
    assert run_to(1, "trainer.accept_changes=true").path == first
    assert run_to(1).path == first


def test_a_link_that_points_elsewhere_is_a_changed_input(project):
    shutil.copytree("model", "earlier")
    Path("latest").symlink_to("earlier")
    run_to(1, "model.name=latest")
    edit_weights()
    Path("latest").unlink()
    Path("latest").symlink_to("model")
    with pytest.raises(RunFolderError, match="the model's weights"):
        run_to(1, "model.name=latest")


def test_an_accepted_config_is_the_one_that_the_run_goes_on_with(project):
    run_to(1)
    file = Path("model/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"rms_norm_eps": 0.1}))
    folder = run_to(1, "trainer.accept_changes=true")
    assert json.loads((folder.model / "config.json").read_text())["rms_norm_eps"] == 0.1


def test_a_damaged_record_does_not_stop_other_runs(project, caplog):
    (run_to(1).path / "run.json").write_text('{"format": 2, "is_default": true}')
    assert run_to(1, "seed=5").steps() == [1] and "run.json is damaged" in caplog.text


def test_a_dated_template_resumes_with_the_prompts_that_it_began_with(project, monkeypatch):
    Path("model/chat_template.jinja").write_text(DATED_TEMPLATE)
    seen = []
    for day in 14, 15:
        today = type("Clock", (), {"now": lambda day=day: datetime(2027, 3, day)})
        monkeypatch.setattr(setup, "datetime", today)
        with claimed(*COMMAND) as (folder, made):
            save_step(folder, day)
            seen.append((folder.path, made.prompts.items[0][1].tolist()))
    assert seen[0] == seen[1] and seen[0][1][:2] == [1, 4]


@pytest.mark.parametrize("went_on_otherwise", [False, True])
def test_a_default_folder_of_format_1_is_found_by_the_same_command(project, went_on_otherwise):
    began = shutil.copytree(FORMAT_1 / "run", project / "outputs/model-ppo-212c885e")
    if went_on_otherwise:
        otherwise = [f"trainer.output_dir={began}", "packing.layout=bshd"]
        with claimed(*otherwise, file=FORMAT_1 / "settings.yaml") as (folder, _):
            assert folder.path == began
    for _ in range(2):
        with claimed("model.name=./model/", file=FORMAT_1 / "settings.yaml") as (folder, _):
            assert folder.path == began and folder.last_sound_step() == 2
    with claimed("packing.layout=bshd", file=FORMAT_1 / "settings.yaml") as (folder, _):
        assert folder.path != began


def test_a_damaged_newest_checkpoint_is_set_aside_for_the_one_before(project, caplog):
    run_to(1)
    folder = run_to(2)
    truncate(folder.checkpoint(2) / "actor/rank_0_0.safetensors")
    assert folder.last_sound_step() == 1 and folder.steps() == [1]
    assert "step_2/actor/rank_0_0.safetensors is damaged" in caplog.text
    assert any(folder.checkpoints.glob("damaged_2_*"))

    (folder.checkpoint(1) / "state.json").write_text("")
    with pytest.raises(CheckpointError, match=r"no checkpoint is whole: .*state\.json"):
        folder.last_sound_step()
    assert folder.steps() == [1]


@pytest.mark.parametrize(
    "file", ["checkpoints/step_1/actor/rank_0_0.safetensors", "model/tokenizer.json"]
)
def test_an_export_refuses_damage_and_names_the_file(project, file):
    folder = run_to(1)
    zeros_inside(folder.path / file)
    with pytest.raises(SystemExit, match=f"{file} is damaged"):
        cli.main(["export", str(folder.path), "export"])
    assert not Path("export").exists()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_export_has_by_default_the_very_weights_that_the_run_computed_with(project, dtype):
    with claimed(*COMMAND) as (folder, _):
        actor = save_step(folder, 1, dtype)
    cli.main(["export", str(folder.path), "export"])
    (trained,) = actor.export()
    torch.testing.assert_close(load_file("export/model.safetensors"), trained, rtol=0, atol=0)


def fill_the_disk(path):
    os.chdir(path)
    folder = run_to(1)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))  # writes fail, as on a full disk
    with pytest.raises(CheckpointError) as error:
        save_step(folder, 2)
    return str(error.value), folder.last_sound_step(), os.listdir(folder.checkpoints)


def test_a_failed_save_leaves_the_last_checkpoint_whole(project):
    ((message, step, names),) = ranks.run(1, fill_the_disk, project)
    assert "cannot save step 2" in message and "that of step 1 is whole" in message
    assert (step, names) == (1, ["step_1"])


def test_a_folder_is_refused_if_it_is_in_use_foreign_or_newer(project):
    named = "trainer.output_dir=run"
    record = run_to(1, named).path / "run.json"
    with claimed(*COMMAND, named), pytest.raises(RunFolderError, match="another run is using"):
        run_to(1, named)
    record.write_text('{"format": 3}')
    with pytest.raises(RunFolderError, match="has format 3"):
        run_to(1, named)
    record.unlink()
    with pytest.raises(RunFolderError, match=r"holds checkpoints but no run\.json"):
        run_to(1, named)


def test_resuming_forgets_later_steps_and_a_torn_line(tmp_path):
    lines = [json.dumps({"step": step}) + "\n" for step in (1, 2, 3)]
    (tmp_path / "metrics.jsonl").write_text("".join(lines) + '{"ste')
    Report(tmp_path, done=2, config=config.load()).close()
    assert (tmp_path / "metrics.jsonl").read_text() == "".join(lines[:2])


def test_evaluating_on_the_training_prompts_is_warned_of(project, caplog):
    with claimed(*COMMAND, "data.eval_path=./prompts.jsonl"):
        assert "12 of the 12 prompts in data.eval_path are in data.path too" in caplog.text


def test_a_folder_without_checkpoints_starts_from_step_0(tmp_path):
    assert RunFolder(tmp_path / "new").last_sound_step() == 0
