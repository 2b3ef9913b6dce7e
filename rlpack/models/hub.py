"""Find a Hugging Face model, and read its config and its weights, a tensor at a time."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rlpack.errors import ModelFileError, UnsupportedError
from rlpack.models.family import family_of
from rlpack.ops.fp8_blocks import E4M3, scale_blocks, widen
from rlpack.quant import Quantized, expand_scales

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# The files that travel with a model's weights and config.
COMPANIONS = (
    "tokenizer*",
    "*_tokens*.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "generation_config.json",
    "*processor_config.json",
)
EXPERT_WEIGHT = re.compile(r"(?P<experts>.*\.experts)\.(?P<index>\d+)\.(?P<kind>\w+)_proj\.weight")
FUSED_HALVES = {"gate": 0, "up": 1}


def model_folder(name_or_folder: str | Path, weights: bool = True) -> Path:
    """A local folder, or the hub's model of that name, downloaded to the cache.

    Args:
        name_or_folder: A folder wins over a hub model of the same name.
        weights: False downloads only the config and the tokenizer.

    Raises:
        ModelFileError: It is neither.
    """
    folder = Path(name_or_folder).expanduser()
    if folder.is_dir():
        return folder.resolve()

    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "*.model", "*.jinja"]
    if weights:
        patterns.append("model*.safetensors")
    try:
        return Path(snapshot_download(str(name_or_folder), allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise ModelFileError(
            f"{str(name_or_folder)!r} is neither a folder nor a model on the hub: {error}"
        ) from error


def read_config(folder: Path) -> Any:
    """The folder's config.json as transformers reads it. No code of the folder's is run."""
    from transformers import AutoConfig

    if not (folder / "config.json").is_file():
        raise ModelFileError(f"{folder} holds no config.json, so it is not a Hugging Face model")
    return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def open_model(folder: Path) -> tuple[Any, "StoredWeights"]:
    """A folder's config and weights.

    A config may say that the embeddings are tied although the checkpoint has a head of its own.
    As in transformers the stored head wins, and the config that is returned says so.
    """
    config = read_config(folder)
    weights = StoredWeights(folder, config)
    if config.tie_word_embeddings and weights.has_own_head():
        config.tie_word_embeddings = False
        weights = StoredWeights(folder, config)
    return config, weights


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files of the model in `folder`."""
    if (folder / SINGLE_FILE).is_file():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).is_file():
        raise ModelFileError(f"{folder} holds no safetensors weights")
    file_of_weight = json.loads((folder / INDEX_FILE).read_bytes())["weight_map"]
    return [folder / name for name in sorted(set(file_of_weight.values()))]


class StackedPlace(NamedTuple):
    """Where one expert's weight lies when transformers stacks all experts in one tensor."""

    name: str
    expert: int
    half: int | None
    """Gate and up share their stack. None for the down projection."""

    def half_of(self, weight: Tensor) -> Tensor:
        """This weight's part of its expert's [out, in] matrix."""
        return weight if self.half is None else weight.chunk(2)[self.half]


def stacked_place(name: str) -> StackedPlace | None:
    """None unless `name` is the weight of a single expert."""
    match = EXPERT_WEIGHT.fullmatch(name)
    if match is None:
        return None
    half = FUSED_HALVES.get(match["kind"])
    stack = "down_proj" if half is None else "gate_up_proj"
    return StackedPlace(f"{match['experts']}.{stack}", int(match["index"]), half)


class StoredWeights(Mapping[str, Tensor]):
    """A folder's weights by name.

    FP8 weights are dequantised, each of the stacked experts answers to its own name, and tied
    embeddings answer to the embedding's, whichever name they are stored under.
    """

    def __init__(self, folder: Path, config: Any) -> None:
        self._names = family_of(config).names
        self._tied = config.tie_word_embeddings
        self._block = _fp8_block(config)
        try:
            files = [safe_open(path, "pt") for path in weight_files(folder)]
        except SafetensorError as error:
            raise ModelFileError(f"the weights in {folder} are damaged: {error}") from error
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def has_own_head(self) -> bool:
        """Whether both an embedding and an LM head are stored, and they differ."""
        embedding, head = self._names.embedding, self._names.lm_head
        if embedding not in self._files or head not in self._files:
            return False
        return not torch.equal(self[embedding].float(), self[head].float())

    def __getitem__(self, name: str) -> Tensor:
        name = self._stored_name(name)
        place = None if name in self._files else stacked_place(name)
        if place is None:
            return self._read_plain(name, ...)
        return place.half_of(self._read_plain(place.name, place.expert))

    def __contains__(self, name: object) -> bool:
        if self._stored_name(str(name)) in self._files:
            return True
        place = stacked_place(str(name))
        return place is not None and place.name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def _stored_name(self, name: str) -> str:
        if self._tied and name == self._names.embedding and name not in self._files:
            name = self._names.lm_head if self._names.lm_head in self._files else name
        # Some releases of transformers save a text model under its multimodal names.
        multimodal = name.replace("model.", "model.language_model.", 1)
        return multimodal if name not in self._files and multimodal in self._files else name

    def _read(self, name: str) -> Tensor:
        return self._files[name].get_tensor(name)

    def _read_plain(self, name: str, expert: Any) -> Tensor:
        """One expert of a stored tensor, or all of it for `...`, in 16 bits or more."""
        weight = self._read(name)
        if weight.itemsize > 1:
            return weight[expert]

        scale_names = [key for key in (f"{name}_scale_inv", f"{name}_scale") if key in self._files]
        if weight.dtype != E4M3 or not scale_names:
            raise ModelFileError(
                f"{name} is stored as {weight.dtype}, which needs to be E4M3 with a scale beside it"
            )
        scale = self._read(scale_names[0])
        if scale.dtype == torch.uint8:
            return Quantized("mxfp8", weight[expert], scale[expert]).dequantize()
        if self._block is None or scale.dim() != weight.dim():
            channel_scales = expand_scales(scale, weight.shape, name)[expert]
            return widen(weight[expert]).mul_(channel_scales[..., None])

        sides = zip(weight.shape[-2:], self._block, strict=True)
        blocks = [math.ceil(side / block_side) for side, block_side in sides]
        if list(scale.shape[-2:]) != blocks:
            raise ModelFileError(
                f"scales of shape {tuple(scale.shape)} do not fit {name} in blocks of {self._block}"
            )
        return scale_blocks(widen(weight[expert]), scale[expert].float(), self._block)


def _fp8_block(config: Any) -> tuple[int, int] | None:
    """The block that one scale covers, if the checkpoint has blocks. Refuses all but FP8."""
    quantization = getattr(config, "quantization_config", None)
    if not quantization:
        return None
    method = quantization.get("quant_method")
    schemes = [group["weights"] for group in quantization.get("config_groups", {}).values()]
    all_fp8 = all(scheme["type"] == "float" and scheme["num_bits"] == 8 for scheme in schemes)
    if method not in ("fp8", "compressed-tensors") or not all_fp8:
        raise UnsupportedError(
            f"the model's quantization_config ({quantization.get('format', method)}) "
            "is not implemented: only FP8 checkpoints load"
        )
    if schemes:
        return schemes[0].get("block_structure")
    return quantization.get("weight_block_size")
