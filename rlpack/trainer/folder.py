"""A run's output folder: whose it is, and its checkpoints.

run.json                format version, and the settings that identify the run
model/                  the Hugging Face config and tokenizer
checkpoints/step_N/     actor/, critic/ and state.json; it has this name only once it is whole
"""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rlpack.actor.hub import COMPANIONS
from rlpack.trainer.config import leaves
from rlpack.trainer.schema import TINY, Config

FORMAT = 1
OWN_NAMES = ("metrics.jsonl", "checkpoints", "model", "tensorboard", "progress.png")
# Settings that may change when a run resumes. The data counts by its content.
FREE = (
    "parallel.",
    "packing.",
    "trainer.",
    "ray.",
    "data.",
    "rollout.workers",
    "rollout.batch_size",
    "algorithm.skip",
    "model.recompute",
    "model.backend",
    "model.head_chunks",
    "model.expert_chunks",
)


def identity(config: Config, data_digest: str) -> dict[str, Any]:
    return {key: value for key, value, _ in leaves(config) if not key.startswith(FREE)} | {
        "data": data_digest
    }


def default_path(config: Config, data_digest: str) -> Path:
    """The same command leads to the same folder, and so resumes."""
    settings = repr((identity(config, data_digest), config.parallel, config.packing))
    name = f"{Path(config.model.name).name}-{config.algorithm.name}-{hashlib.sha256(settings.encode()).hexdigest()[:8]}"
    return Path("outputs", name)


def write_whole(path: Path, text: str) -> None:
    """After a crash the file holds the old text or the new."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    _flush(partial)
    partial.replace(path)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _read_versioned(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
        version = stored["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not rlpack's, or is damaged: {error!r}") from None
    if version != FORMAT:
        raise ValueError(
            f"{path} has format {version}, but this rlpack reads format {FORMAT}: upgrade rlpack"
        )
    return stored


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        self.model, self.checkpoints = self.path / "model", self.path / "checkpoints"

    @contextlib.contextmanager
    def claim(self, config: Config, data_digest: str, model: Path) -> Iterator[None]:
        """Hold the folder for this run. One that belongs to another is refused and left as it is."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise ValueError(f"another run is using {self.path}") from None
        with lock:
            mine, record = identity(config, data_digest), self.path / "run.json"
            if record.exists():
                # A setting added since the run began had its default then.
                theirs = identity(Config(), "") | _read_versioned(record)["identity"]
                changed = [
                    f"{key} was {theirs[key]}, not {value}"
                    for key, value in mine.items()
                    if theirs[key] != value
                ]
                if changed and (self.steps() or self._has_metrics()):
                    raise ValueError(
                        f"{self.path} belongs to another run: {'; '.join(changed)}. Set trainer.output_dir"
                    )
            elif taken := [name for name in OWN_NAMES if (self.path / name).exists()]:
                raise ValueError(
                    f"{self.path} holds {taken[0]} but no run.json. Set another trainer.output_dir"
                )
            write_whole(record, json.dumps({"format": FORMAT, "identity": mine}, indent=2))
            if not self.steps():
                self._keep_model(
                    model, ("*",) if config.model.name == TINY else ("config.json", *COMPANIONS)
                )
            yield

    def _keep_model(self, source: Path, patterns: tuple[str, ...]) -> None:
        if source != self.model:
            shutil.rmtree(self.model, ignore_errors=True)
            self.model.mkdir()
            for file in (file for pattern in patterns for file in source.glob(pattern)):
                shutil.copyfile(file, self.model / file.name)

    def _has_metrics(self) -> bool:
        return (metrics := self.path / "metrics.jsonl").exists() and metrics.stat().st_size > 0

    def steps(self) -> list[int]:
        names = (path.name.removeprefix("step_") for path in self.checkpoints.glob("step_*"))
        return sorted(int(name) for name in names if name.isdigit())

    def checkpoint(self, step: int) -> Path:
        _read_versioned((path := self.checkpoints / f"step_{step}") / "state.json")
        return path

    def save(
        self, step: int, write: Callable[[Path], None], state: dict[str, Any], keep: int
    ) -> None:
        """Older checkpoints go only once the new one is on disk."""
        for leftover in self.checkpoints.glob("partial_*"):
            shutil.rmtree(leftover, ignore_errors=True)
        partial = self.checkpoints / f"partial_{step}_{os.urandom(4).hex()}"
        try:
            partial.mkdir(parents=True)
            write(partial)
            (partial / "state.json").write_text(
                json.dumps({"format": FORMAT, "step": step} | state)
            )
            for path in (*partial.rglob("*"), partial):
                _flush(path)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            free = shutil.disk_usage(self.path).free / 2**20
            kept = (
                f"that of step {self.steps()[-1]} is whole"
                if self.steps()
                else "there is no earlier one"
            )
            raise OSError(
                f"cannot save step {step}, with {free:,.0f} MiB of disk free; {kept}. {error}"
            ) from error
        partial.rename(self.checkpoints / f"step_{step}")
        _flush(self.checkpoints)
        for old in self.steps()[:-keep]:
            shutil.rmtree(
                (self.checkpoints / f"step_{old}").rename(self.checkpoints / f"partial_{old}")
            )
