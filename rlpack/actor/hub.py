"""Hugging Face checkpoint folders: read a tensor at a time, written a bucket at a time."""

import copy
import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rlpack.actor.families import expert_count
from rlpack.ops.fp8_blocks import BLOCK, E4M3, scale_blocks, widen
from rlpack.quant import Quantized, expand_scales, formats

SINGLE, INDEX, FILE_BYTES = "model.safetensors", "model.safetensors.index.json", 4 * 2**30
COMPANIONS = (
    "tokenizer*",
    "*_tokens*.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "generation_config.json",
)
FP8_CT = "fp8_block_ct"
"""FP8 blocks in compressed-tensors' form, in which transformers also reads partial blocks on a CPU."""
EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def stacked(name: str) -> tuple[str, int, int | None] | None:
    """For one expert's weight: the tensor in which transformers stacks it, its index, and which half it is."""
    if not (match := EXPERT.fullmatch(name)):
        return None
    half = {"gate": 0, "up": 1, "down": None}[match[3]]
    return f"{match[1]}.{'down' if half is None else 'gate_up'}_proj", int(match[2]), half


class Checkpoint(Mapping[str, Tensor]):
    """Weights by name. FP8 ones are dequantised, and each of the stacked experts answers to its own name."""

    def __init__(self, folder: Path, config: Any) -> None:
        quantization = getattr(config, "quantization_config", None) or {}
        groups = [group["weights"] for group in quantization.get("config_groups", {}).values()]
        method, all_fp8 = (
            quantization.get("quant_method"),
            all(g["type"] == "float" and g["num_bits"] == 8 for g in groups),
        )
        if quantization and not (method in ("fp8", "compressed-tensors") and all_fp8):
            kind = quantization.get("format", method)
            raise ValueError(
                f"the model's quantization_config ({kind}) is not implemented: only FP8 checkpoints load"
            )
        self.block = quantization.get("weight_block_size") or next(
            (g.get("block_structure") for g in groups), None
        )
        names = [SINGLE]
        if not (folder / SINGLE).is_file():
            if not (folder / INDEX).is_file():
                raise ValueError(f"{folder} holds no safetensors weights")
            names = sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
        try:
            files = [safe_open(folder / name, "pt") for name in names]
        except SafetensorError as error:
            raise ValueError(f"the weights in {folder} are damaged: {error}") from error
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def _read(self, name: str) -> Tensor:
        return self._files[name].get_tensor(name)

    def __getitem__(self, name: str) -> Tensor:
        place = None if name in self._files else stacked(name)
        name, expert, half = place or (name, ..., None)
        weight = self._read(name)
        if weight.itemsize == 1:
            weight = self._dequantize(name, weight, expert)
        elif place:
            weight = weight[expert]
        return weight if half is None else weight.chunk(2)[half]

    def _dequantize(self, name: str, weight: Tensor, expert: Any) -> Tensor:
        scale = next(
            (
                self._read(key)
                for key in (f"{name}_scale_inv", f"{name}_scale")
                if key in self._files
            ),
            None,
        )
        if weight.dtype != E4M3 or scale is None:
            raise ValueError(
                f"{name} is stored as {weight.dtype}, which needs to be E4M3 with a scale beside it"
            )
        if scale.dtype == torch.uint8:
            return Quantized("mxfp8", weight[expert], scale[expert]).dequantize()
        if self.block and scale.dim() == weight.dim():
            if list(scale.shape[-2:]) != [
                -(-n // size) for n, size in zip(weight.shape[-2:], self.block, strict=True)
            ]:
                raise ValueError(
                    f"scales of shape {tuple(scale.shape)} do not fit {name} in blocks of {self.block}"
                )
            return scale_blocks(widen(weight[expert]), scale[expert].float(), self.block)
        return widen(weight[expert]).mul_(
            expand_scales(scale, weight.shape, name)[expert][..., None]
        )

    def __contains__(self, name: object) -> bool:
        return name in self._files or (stacked(str(name)) or [None])[0] in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def weight_format(format: str) -> str:
    """The format of rlpack.quant that a folder of this format holds."""
    return "fp8_block" if format == FP8_CT else format


def _stored(name: str, weight: Tensor | Quantized, format: str | None) -> dict[str, Tensor]:
    if isinstance(weight, Tensor):
        return {name: weight}
    endings = {
        "fp8_block": ["", "_scale_inv"],
        FP8_CT: ["", "_scale"],
        "mxfp8": ["", "_scale"],
    }.get(format or "")
    endings = endings or ["_packed", "_scale", "_global_scale"]
    return {name + ending: tensor for ending, tensor in zip(endings, weight.tensors, strict=False)}


def _quantization_config(config: Any, format: str) -> dict[str, Any]:
    routers = [
        f"model.layers.{i}.mlp.gate"
        for i in range(config.num_hidden_layers)
        if expert_count(config)
    ]
    skipped = ["lm_head", *routers]
    if format == "fp8_block":
        fixed = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        return fixed | {
            "weight_block_size": [BLOCK, BLOCK],
            "ignored_layers": skipped,
            "modules_to_not_convert": skipped,
        }
    return {
        "quant_method": "compressed-tensors",
        "format": {FP8_CT: "float-quantized", "mxfp8": "mxfp8-quantized"}.get(
            format, f"{format}-pack-quantized"
        ),
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": json.loads(formats.scheme(weight_format(format)).model_dump_json())
        },
        "ignore": skipped,
    }


def save(
    folder: Path,
    buckets: Iterable[Mapping[str, Tensor | Quantized]],
    config: Any,
    dtype: torch.dtype,
    format: str | None,
    source: Path | None,
) -> None:
    """Write a model. An earlier one in the folder is replaced only once all the new files are written."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as temporary:
        staging, files, size = Path(temporary), dict[str, str](), 0
        for number, bucket in enumerate(buckets, 1):
            tensors = {
                key: x.cpu()
                for name, weight in bucket.items()
                for key, x in _stored(name, weight, format).items()
            }
            try:
                save_file(
                    tensors, staging / (file := f"model-{number:05}.safetensors"), {"format": "pt"}
                )
            except SafetensorError as error:
                raise OSError(f"cannot write to {folder}: {error}") from error
            files |= dict.fromkeys(tensors, file)
            size += sum(x.nbytes for x in tensors.values())
        if number == 1:
            (staging / file).rename(staging / SINGLE)
        else:
            (staging / INDEX).write_text(
                json.dumps({"metadata": {"total_size": size}, "weight_map": files}, indent=2)
            )
        for companion in (
            (path for pattern in COMPANIONS for path in source.glob(pattern)) if source else ()
        ):
            shutil.copyfile(companion, staging / companion.name)
        config = copy.deepcopy(config)
        vars(config).pop("quantization_config", None)
        config.update(
            {"dtype": dtype}
            | ({"quantization_config": _quantization_config(config, format)} if format else {})
        )
        config.save_pretrained(staging)
        stale = {
            *folder.glob(SINGLE),
            *folder.glob(INDEX),
            *folder.glob("model-[0-9]*.safetensors"),
        }
        for path in stale - {path.replace(folder / path.name) for path in list(staging.iterdir())}:
            path.unlink()
