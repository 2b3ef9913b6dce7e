"""A run's output folder, format 2.

run.json                the format, the run's identity, and checksums of model/
model/                  the Hugging Face config and tokenizer
checkpoints/step_N/     actor/, critic/ and state.json; it has this name only once it is whole
rollouts/step_N.jsonl   what the model wrote; nothing else depends on these
"""

import json
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlpack.actor.checkpoint.opening import open_checkpoint
from rlpack.errors import CheckpointError, RunFolderError
from rlpack.integrity import file_checksum, flush, read_json, verify_file, write_whole
from rlpack.models import hub
from rlpack.models.saving import copy_companions
from rlpack.trainer.identity import Identity
from rlpack.trainer.saved_rollouts import ROLLOUTS

log = logging.getLogger("rlpack")

FORMAT = 2
RECORD = "run.json"
STATE = "state.json"
METRICS = "metrics.jsonl"
OWN_NAMES = (METRICS, "checkpoints", "model", "tensorboard", "progress.png", ROLLOUTS)


class RunFolder:
    """The files of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        self.model = self.path / "model"
        self.checkpoints = self.path / "checkpoints"

    def read_record(self) -> dict[str, Any]:
        """What run.json holds, in whichever format it has."""
        return _read_versioned(self.path / RECORD)

    def write_record(self, identity: Identity, origin: dict[str, Any], with_model: bool) -> None:
        """`origin` says whether the folder was chosen by default, so that a command may find it."""
        files = sorted(self.model.iterdir()) if with_model else []
        record = {
            "format": FORMAT,
            **origin,
            "identity": identity.to_json(),
            "model_files": {file.name: file_checksum(file) for file in files if file.is_file()},
        }
        write_whole(self.path / RECORD, json.dumps(record, indent=2))

    def refuse_foreign_files(self) -> None:
        """Raise a `RunFolderError` if a new run would overwrite files that no run made."""
        for name in OWN_NAMES:
            if (self.path / name).exists():
                raise RunFolderError(
                    f"{self.path} holds {name} but no {RECORD}. Set another trainer.output_dir"
                )

    def has_progress(self) -> bool:
        """Whether any step was taken here."""
        metrics = self.path / METRICS
        return bool(self.steps()) or (metrics.exists() and metrics.stat().st_size > 0)

    def keep_model(self, source: Path, config: Any, with_weights: bool) -> None:
        """Copy what an export needs, so that it does not depend on the starting model."""
        if source == self.model:
            return
        shutil.rmtree(self.model, ignore_errors=True)
        self.model.mkdir()
        for file in hub.weight_files(source) if with_weights else []:
            shutil.copyfile(file, self.model / file.name)
        self.describe_model(source, config)

    def describe_model(self, source: Path, config: Any) -> None:
        """Write the model's config and tokenizer."""
        config.save_pretrained(self.model)
        copy_companions(source, self.model)
        for file in self.model.iterdir():
            flush(file)

    def verify_model(self) -> None:
        """Raise a `CheckpointError` that names a damaged file in model/."""
        for name, checksum in self.read_record().get("model_files", {}).items():
            verify_file(self.model / Path(name).name, checksum)

    def steps(self) -> list[int]:
        """Those that have a checkpoint, ascending."""
        numbers = [path.name.removeprefix("step_") for path in self.checkpoints.glob("step_*")]
        return sorted(int(number) for number in numbers if number.isdigit())

    def checkpoint(self, step: int) -> Path:
        """The folder of a step's checkpoint."""
        return self.checkpoints / f"step_{step}"

    def verify(self, step: int) -> None:
        """Read a whole checkpoint, and raise a `CheckpointError` that names a damaged file."""
        checkpoint = self.checkpoint(step)
        if _read_versioned(checkpoint / STATE).get("step") != step:
            raise CheckpointError(f"{checkpoint / STATE} is not that of step {step}")
        config = hub.read_config(self.model)
        settings = self.read_record()["identity"]
        has_critic = settings.get("settings", settings)["algorithm.name"] == "ppo"
        for role in ["actor", "critic"] if has_critic else ["actor"]:
            open_checkpoint(checkpoint / role, config).verify()

    def last_sound_step(self) -> int:
        """The newest step whose checkpoint is whole, or 0 if none was saved.

        Newer, damaged checkpoints are set aside as damaged_N, and not deleted.

        Raises:
            CheckpointError: There are checkpoints, and all are damaged.
        """
        damage: dict[int, CheckpointError] = {}
        for step in reversed(self.steps()):
            try:
                self.verify(step)
            except CheckpointError as error:
                damage[step] = error
                continue
            for damaged, cause in damage.items():
                aside = self.checkpoints / f"damaged_{damaged}_{os.urandom(4).hex()}"
                self.checkpoint(damaged).rename(aside)
                log.warning(f"{cause}\nstep {damaged} is now {aside}; going on from step {step}")
            return step
        if damage:
            causes = "; ".join(map(str, damage.values()))
            raise CheckpointError(
                f"no checkpoint is whole: {causes}. Restore one, or remove them to start again"
            )
        return 0

    def save(self, step: int, write: Callable[[Path], None], keep: int) -> None:
        """Have `write` fill a checkpoint. Older ones go only once the new one is on disk.

        Raises:
            CheckpointError: It cannot be written. The earlier ones are untouched.
        """
        for leftover in self.checkpoints.glob("partial_*"):
            shutil.rmtree(leftover, ignore_errors=True)
        # A worker of an earlier attempt may still be writing, so the name is never used twice.
        partial = self.checkpoints / f"partial_{step}_{os.urandom(4).hex()}"
        try:
            partial.mkdir(parents=True)
            write(partial)
            (partial / STATE).write_text(json.dumps({"format": FORMAT, "step": step}))
            for path in (*partial.rglob("*"), partial):
                flush(path)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise CheckpointError(f"cannot save step {step}, {self._outlook()}. {error}") from error
        partial.rename(self.checkpoint(step))
        flush(self.checkpoints)
        for old in self.steps()[:-keep]:
            # Renamed first, so that a crash leaves no half-deleted step_N.
            doomed = self.checkpoint(old).rename(self.checkpoints / f"partial_{old}")
            shutil.rmtree(doomed)

    def _outlook(self) -> str:
        free_mib = shutil.disk_usage(self.path).free / 2**20
        steps = self.steps()
        kept = f"that of step {steps[-1]} is whole" if steps else "there is no earlier one"
        return f"with {free_mib:,.0f} MiB of disk free; {kept}"


def _read_versioned(path: Path) -> dict[str, Any]:
    stored = read_json(path)
    version = stored.get("format")
    if not isinstance(version, int):
        raise CheckpointError(f"{path} is not rlpack's, or is damaged: it names no format")
    if not 1 <= version <= FORMAT:
        raise RunFolderError(
            f"{path} has format {version}, but this rlpack reads up to {FORMAT}: upgrade rlpack"
        )
    return stored
