"""Read a checkpoint as whole tensors under Hugging Face names, a tensor at a time."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from rlpack.errors import CheckpointError
from rlpack.integrity import read_sealed, verify_file
from rlpack.models.layout import Layout

WEIGHTS = "param"
MOMENTS = ("exp_avg", "exp_avg_sq")
CONSTANTS = "constants.safetensors"
"""The file with a model's tensors that are not trained, if it has any."""


def index_name(rank: int) -> str:
    """The file that lists what a rank wrote."""
    return f"rank_{rank}.json"


@dataclass(frozen=True, kw_only=True)
class Range:
    """Consecutive values of one flattened Megatron parameter, as one rank held it."""

    file: str
    key: str
    layout: Layout
    shape: tuple[int, ...]
    """Of the parameter on that rank."""
    part: int
    """Which tensor-parallel part of the whole that parameter is."""
    start: int

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Range":
        fields: dict[str, Any] = entry | {"layout": Layout(**entry["layout"])}
        return cls(**fields)

    def tensor_name(self, kind: str) -> str:
        """The name in `file` of the weights, or of one of the moments."""
        return f"{kind}/{self.key}"


class Stored(ABC):
    """A checkpoint of one model and its optimizer, in any format."""

    updates: int
    """The optimizer steps that it has taken."""
    dtype: torch.dtype
    """What the model computed in."""

    @abstractmethod
    def verify(self) -> None:
        """Read every byte, and raise a `CheckpointError` that names the first damaged file."""

    @abstractmethod
    def names(self) -> list[str]:
        """Of all tensors."""

    @abstractmethod
    def read(self, kind: str, name: str) -> Tensor:
        """A whole fp32 tensor of the weights, or of one of the moments."""

    def tensors(self, kind: str = WEIGHTS) -> Mapping[str, Tensor]:
        """All tensors of one kind, each read when it is asked for."""
        return _Tensors(self, kind)

    def scaling_files(self) -> list[Path]:
        """The files that hold the history of delayed FP8 scaling."""
        return []


class _Tensors(Mapping[str, Tensor]):
    def __init__(self, stored: Stored, kind: str) -> None:
        self._stored = stored
        self._kind = kind
        self._names = dict.fromkeys(stored.names())

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._stored.read(self._kind, name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class StoredRanges(Stored):
    """What `save` writes.

    Raises:
        CheckpointError: A rank's list is missing or damaged.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        first = read_sealed(folder / index_name(0))
        self.updates = first["updates"]
        self.dtype = getattr(torch, first["dtype"])
        self._checksums: dict[str, str] = {}
        self._ranges: dict[str, list[Range]] = defaultdict(list)
        for rank in range(first["ranks"]):
            index = read_sealed(folder / index_name(rank))
            self._checksums.update(index["files"])
            for entry in index["ranges"]:
                stored = Range.from_json(entry)
                for name in stored.layout.names:
                    self._ranges[name].append(stored)

    def verify(self) -> None:
        for file, checksum in self._checksums.items():
            verify_file(self._path(file), checksum)

    def names(self) -> list[str]:
        if CONSTANTS not in self._checksums:
            return list(self._ranges)
        with safe_open(self._path(CONSTANTS), "pt") as file:
            return [*self._ranges, *file.keys()]

    def read(self, kind: str, name: str) -> Tensor:
        if name not in self._ranges:
            with safe_open(self._path(CONSTANTS), "pt") as file:
                return file.get_tensor(name)
        by_part: dict[int, list[Range]] = defaultdict(list)
        for stored in self._ranges[name]:
            by_part[stored.part].append(stored)
        layout = self._ranges[name][0].layout
        parts = []
        for part in sorted(by_part):
            fused = self._parameter(kind, by_part[part])
            parts.append(layout.view(fused, name).flatten(0, 1))
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, layout.split_axis or 0)
        return whole[: layout.vocab_size]

    def scaling_files(self) -> list[Path]:
        return [self._path(file) for file in self._checksums if file.startswith("scaling")]

    def _parameter(self, kind: str, ranges: list[Range]) -> Tensor:
        pieces = []
        for stored in sorted(ranges, key=lambda stored: stored.start):
            with safe_open(self._path(stored.file), "pt") as file:
                pieces.append(file.get_tensor(stored.tensor_name(kind)))
        flat = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        if len(flat) != math.prod(ranges[0].shape):
            raise CheckpointError(f"{self._folder} holds only part of {ranges[0].key}")
        return flat.view(ranges[0].shape)

    def _path(self, file: str) -> Path:
        # Someone else's checkpoint must not point at files outside itself.
        return self._folder / Path(file).name
