"""Find the folder that belongs to a command, and hold it while the run lasts."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rlpack.errors import CheckpointError, RlpackError, RunFolderError
from rlpack.trainer import format_1
from rlpack.trainer.folder import RECORD, RunFolder
from rlpack.trainer.identity import DESCRIPTION, WEIGHTS, Identity
from rlpack.trainer.schema import TINY_MODELS
from rlpack.trainer.setup import Setup

log = logging.getLogger("rlpack")

OUTPUTS = Path("outputs")


@contextlib.contextmanager
def claim_folder(setup: Setup) -> Iterator[RunFolder]:
    """Hold the run's folder, and set the prompts' clock to when the run began.

    Raises:
        RunFolderError: It is in use, belongs to another run, or the run's inputs have changed.
            The folder is then left as it is.
    """
    current = Identity.of(setup)
    named = setup.config.trainer.output_dir
    folder = RunFolder(Path(named) if named else default_folder(setup, current))
    folder.path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder.path / ".lock").acquire(blocking=False)
    except Timeout:
        raise RunFolderError(f"another run is using {folder.path}") from None
    with lock:
        _take_over(folder, setup, current)
        yield folder


def default_folder(setup: Setup, current: Identity) -> Path:
    """The folder under outputs/ in which the same command ran before, or else a new one."""
    candidates = []
    for record in sorted(OUTPUTS.glob(f"*/{RECORD}")):
        earlier = _identity_if_default(RunFolder(record.parent), setup, current)
        if earlier is not None and current.is_same_command(earlier):
            candidates.append((len(current.changed_inputs(earlier)), record.parent))
    if candidates:
        _, closest = min(candidates)
        return closest
    model = Path(current.inputs[WEIGHTS].source).resolve().name
    return OUTPUTS / f"{model}-{setup.config.algorithm.name}-{current.digest()}"


def _identity_if_default(folder: RunFolder, setup: Setup, current: Identity) -> Identity | None:
    """None for a folder that its user named, or that cannot be read."""
    try:
        record = folder.read_record()
        from_format_1 = _format_1_identity(record)
        if from_format_1 and format_1.is_default_folder(folder.path, from_format_1, setup.config):
            stored = _stored_identity(folder, setup, current)
            return dataclasses.replace(stored, layout=current.layout)
        return _stored_identity(folder, setup, current) if record.get("is_default") else None
    except RlpackError as error:
        log.warning(f"passing over a folder: {error}")
        return None


def _format_1_identity(record: dict[str, Any]) -> dict[str, Any] | None:
    """What a folder of that format was named after. Only this tells which command made it."""
    return record.get("identity" if record["format"] == 1 else "format_1")


def _stored_identity(folder: RunFolder, setup: Setup, current: Identity) -> Identity:
    record = folder.read_record()
    try:
        if record["format"] == 1:
            return format_1.upgrade(folder.path, record["identity"], setup, current)
        return Identity.from_json(record["identity"])
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{folder.path / RECORD} is damaged: {error!r}") from error


def _take_over(folder: RunFolder, setup: Setup, current: Identity) -> None:
    origin: dict[str, Any] = {"is_default": setup.config.trainer.output_dir is None}
    if not (folder.path / RECORD).exists():
        folder.refuse_foreign_files()
    elif folder.has_progress():
        earlier = _stored_identity(folder, setup, current)
        _refuse_changes(folder, setup, current, earlier)
        folder.verify_model()
        if DESCRIPTION in current.changed_inputs(earlier):
            folder.describe_model(setup.folder, setup.model_config)
        setup.set_clock(earlier.began)
        # The command that began the run must still find it, whatever layout it goes on with.
        current = dataclasses.replace(current, began=earlier.began, layout=earlier.layout)
        record = folder.read_record()
        origin = {"is_default": record.get("is_default"), "format_1": _format_1_identity(record)}

    if not folder.steps():
        # First, so that a crash leaves no model/ without a record.
        folder.write_record(current, origin, with_model=False)
        is_tiny = setup.config.model.name in TINY_MODELS
        folder.keep_model(setup.folder, setup.model_config, with_weights=is_tiny)
    folder.write_record(current, origin, with_model=True)


def _refuse_changes(folder: RunFolder, setup: Setup, current: Identity, earlier: Identity) -> None:
    settings = current.changed_settings(earlier)
    if settings:
        raise RunFolderError(
            f"{folder.path} belongs to another run: {'; '.join(settings)}. Set trainer.output_dir"
        )
    inputs = current.changed_inputs(earlier)
    if not inputs:
        return
    changes = "; ".join(f"{name} ({current.inputs[name].source})" for name in inputs)
    if setup.config.trainer.accept_changes:
        log.warning(f"going on although this has changed: {changes}")
        return
    raise RunFolderError(
        f"this has changed since the run in {folder.path} began: {changes}. "
        "Set trainer.accept_changes=true to go on regardless, or trainer.output_dir for a new run"
    )
