import json
import resource
import signal

import pytest

from rlpack import Actor, Optimizer
from rlpack.actor import checkpoint
from rlpack.trainer import config
from rlpack.trainer.folder import RunFolder
from rlpack.trainer.report import Report
from tests import ranks


def fill_the_disk(model, path):
    actor, folder = Actor.from_pretrained(model), RunFolder(path)
    optimizer = Optimizer(actor, lr=1.0)

    def save(step):
        folder.save(
            step, lambda partial: checkpoint.save(partial / "actor", actor, optimizer), {}, keep=1
        )

    save(1)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))  # writes fail, as on a full disk
    with pytest.raises(OSError) as error:
        save(2)
    checkpoint.load(folder.checkpoint(1) / "actor", actor, optimizer)
    return str(error.value)


def test_a_failed_save_leaves_the_last_checkpoint_whole(folders, tmp_path):
    (message,) = ranks.run(1, fill_the_disk, folders(), tmp_path)
    assert "cannot save step 2" in message and "that of step 1 is whole" in message
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step_1"]


def test_a_folder_is_refused_if_it_is_in_use_foreign_or_newer(folders, tmp_path):
    def claim():
        return RunFolder(tmp_path).claim(config.load(), "digest", folders())

    with claim(), pytest.raises(ValueError, match="another run is using"), claim():
        pass
    (tmp_path / "run.json").write_text('{"format": 2}')
    with pytest.raises(ValueError, match="has format 2"), claim():
        pass
    (tmp_path / "run.json").unlink()
    with pytest.raises(ValueError, match=r"holds model but no run\.json"), claim():
        pass


def test_resuming_forgets_later_steps_and_a_torn_line(tmp_path):
    lines = [json.dumps({"step": step}) + "\n" for step in (1, 2, 3)]
    (tmp_path / "metrics.jsonl").write_text("".join(lines) + '{"ste')
    Report(tmp_path, done=2, steps=9).close()
    assert (tmp_path / "metrics.jsonl").read_text() == "".join(lines[:2])
