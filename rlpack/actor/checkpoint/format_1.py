"""Read the checkpoints of run folder format 1: Megatron's distributed format, on torch's.

They hold pickles, of which only known types are loaded. They have no checksums of ours, but each
tensor is a zip archive with a CRC.
"""

import io
import itertools
import pickle
import re
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlpack.actor.checkpoint.stored import WEIGHTS, Stored
from rlpack.errors import CheckpointError
from rlpack.models.family import family_of, head_dim
from rlpack.models.layout import Heads, Layout, layer_layout, outer_layout

METADATA = ".metadata"
COUNTERS = "common.pt"
EMBEDDING_KEY = "embedding.word_embeddings.weight"
MASTER_PREFIX = f"optimizer.state.{WEIGHTS}."
LAYER_PREFIX = "decoder.layers."
# All layers are one tensor, along its first axis, and so are a layer's experts, along the second.
EXPERT_KEY = re.compile(r"mlp\.experts\.experts\.(?P<name>.+)")
KNOWN_TYPES = {
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorStorageMetadata",
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", "float32", "bfloat16"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class _KnownTypes(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in KNOWN_TYPES.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not a known type")
        return super().find_class(module, name)


class _Place(NamedTuple):
    """Where a Hugging Face tensor lies: in which stored tensor, and at which layer and expert."""

    key: str
    leading: tuple[int, ...]
    layout: Layout


class StoredFormat1(Stored):
    """A checkpoint of format 1, of a model with this Hugging Face config.

    Raises:
        CheckpointError: Its lists are damaged, or hold a type that no checkpoint has.
    """

    def __init__(self, folder: Path, config: Any) -> None:
        self._folder = folder
        file = folder / COUNTERS
        try:
            self.updates = int(_load_archive(file.read_bytes())["updates"])
            file = folder / METADATA
            metadata = _KnownTypes(io.BytesIO(file.read_bytes())).load()
            self._shapes = {key: item.size for key, item in metadata.state_dict_metadata.items()}
            self.dtype = metadata.state_dict_metadata[EMBEDDING_KEY].properties.dtype
            self._chunks: dict[str, list[Any]] = defaultdict(list)
            for index, stored in metadata.storage_data.items():
                self._chunks[index.fqn].append((tuple(index.offset), stored))
            self._places = self._find_places(config)
        except Exception as error:  # a damaged pickle can raise anything
            raise CheckpointError(f"{file} is damaged or unsafe: {error!r}") from error

    def verify(self) -> None:
        for chunks in self._chunks.values():
            for _, stored in chunks:
                self._load_chunk(stored)

    def names(self) -> list[str]:
        return list(self._places)

    def read(self, kind: str, name: str) -> Tensor:
        key, leading, layout = self._places[name]
        key = f"optimizer.state.{kind}.{key}"
        fused = torch.zeros(self._shapes[key][len(leading) :])
        for offset, stored in self._chunks[key]:
            if offset[: len(leading)] != leading:
                continue
            chunk = self._load_chunk(stored)
            chunk = chunk.reshape(chunk.shape[len(leading) :])
            sides = zip(offset[len(leading) :], chunk.shape, strict=True)
            fused[tuple(slice(start, start + size) for start, size in sides)] = chunk
        return layout.view(fused, name).flatten(0, 1)[: layout.vocab_size]

    def _load_chunk(self, stored: Any) -> Tensor:
        path = self._folder / Path(stored.relative_path).name
        try:
            with path.open("rb") as file:
                file.seek(stored.offset)
                return _load_archive(file.read(stored.length))
        except Exception as error:
            raise CheckpointError(f"{path} is damaged or unsafe: {error!r}") from error

    def _find_places(self, config: Any) -> dict[str, _Place]:
        names = family_of(config).names
        heads = Heads(config.num_attention_heads, config.num_key_value_heads, head_dim(config))
        keys = [
            key.removeprefix(MASTER_PREFIX) for key in self._shapes if key.startswith(MASTER_PREFIX)
        ]
        found = []
        for key in keys:
            shape = self._shapes[key]
            name = key.removeprefix(LAYER_PREFIX)
            expert_key = EXPERT_KEY.fullmatch(name)
            if name == key:
                head = names.value_head if shape[0] == 1 else names.lm_head
                layout = outer_layout(names, key, shape[0], head, config.vocab_size)
                found.append(_Place(key, (), layout))
            elif expert_key is None:
                for layer in range(shape[0]):
                    layout = layer_layout(names, name, shape[1], heads, layer, None)
                    found.append(_Place(key, (layer,), layout))
            else:
                name = f"mlp.experts.{expert_key['name']}"
                for layer, expert in itertools.product(range(shape[0]), range(shape[1])):
                    layout = layer_layout(names, name, shape[2], heads, layer, expert)
                    found.append(_Place(key, (layer, expert), layout))
        return {name: place for place in found for name in place.layout.names}


def _load_archive(content: bytes) -> Any:
    """What `torch.save` wrote. torch does not check the archive's CRCs itself."""
    damaged_entry = zipfile.ZipFile(io.BytesIO(content)).testzip()
    if damaged_entry is not None:
        raise ValueError(f"{damaged_entry} fails its CRC")
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
