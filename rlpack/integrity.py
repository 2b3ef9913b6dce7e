"""Checksums for what a run stores, so that damage is found before it is loaded."""

import json
import os
from pathlib import Path
from typing import Any

import xxhash

from rlpack.errors import CheckpointError

READ_BYTES = 2**20  # small enough to be hashed while it is in the cache


def file_checksum(path: Path) -> str:
    """A 64-bit XXH3 of the file's bytes. It finds accidents; it is no defence against forgery."""
    digest = xxhash.xxh3_64()
    buffer = memoryview(bytearray(READ_BYTES))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(buffer):
            digest.update(buffer[:size])
    return digest.hexdigest()


def verify_file(path: Path, checksum: str) -> None:
    """Raise a `CheckpointError` that names the file, unless it is there and has this checksum."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing")
    if file_checksum(path) != checksum:
        raise CheckpointError(f"{path} is damaged: its checksum is not the one that was saved")


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: Path, text: str) -> None:
    """Write a text file that after a crash holds the old text or the new."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    flush(partial)
    partial.replace(path)


def write_sealed(path: Path, content: dict[str, Any]) -> None:
    """Write a JSON object with a checksum of its own."""
    write_whole(path, json.dumps(content | {"checksum": _content_checksum(content)}))


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object, or raise a `CheckpointError` that names the file."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None
    except ValueError as error:
        raise CheckpointError(f"{path} is damaged: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} is damaged: it holds no JSON object")
    return content


def read_sealed(path: Path) -> dict[str, Any]:
    """Read what `write_sealed` wrote, or raise a `CheckpointError` that names the file."""
    content = read_json(path)
    checksum = content.pop("checksum", None)
    if checksum != _content_checksum(content):
        raise CheckpointError(f"{path} is damaged: its checksum is not the one that was saved")
    return content


def _content_checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())
