"""Write a Hugging Face folder, a bucket of weights at a time."""

import copy
import json
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from rlpack.errors import InputError
from rlpack.models.family import family_of
from rlpack.models.hub import COMPANIONS, INDEX_FILE, SINGLE_FILE
from rlpack.ops.fp8_blocks import BLOCK
from rlpack.quant import Quantized, formats


class FolderFormat(NamedTuple):
    """How a folder stores quantised weights."""

    weights: str
    """The format of `rlpack.quant` that it holds."""
    suffixes: tuple[str, ...]
    """What a weight's name gains for its data, its scales and its global scale."""
    packing: str | None
    """compressed-tensors' name for the form. None for transformers' own `fp8` method."""


FOLDER_FORMATS = {
    "fp8_block": FolderFormat("fp8_block", ("", "_scale_inv"), None),
    # The same bytes. In this form transformers also reads partial blocks on a CPU.
    "fp8_block_ct": FolderFormat("fp8_block", ("", "_scale"), "float-quantized"),
    "mxfp8": FolderFormat("mxfp8", ("", "_scale"), "mxfp8-quantized"),
    "mxfp4": FolderFormat("mxfp4", ("_packed", "_scale"), "mxfp4-pack-quantized"),
    "nvfp4": FolderFormat("nvfp4", ("_packed", "_scale", "_global_scale"), "nvfp4-pack-quantized"),
}


def folder_format(name: str) -> FolderFormat:
    """Look a format up, or raise an `InputError` that lists the choices."""
    if name not in FOLDER_FORMATS:
        raise InputError(f"unknown format {name!r}; choose from {', '.join(FOLDER_FORMATS)}")
    return FOLDER_FORMATS[name]


def save_model(
    folder: Path,
    buckets: Iterable[Mapping[str, Tensor | Quantized]],
    config: Any,
    dtype: torch.dtype,
    format: FolderFormat | None,
    source: Path | None,
) -> None:
    """Write a model. An earlier one in the folder is replaced only once all new files exist.

    Args:
        folder: It is made if it is missing.
        buckets: Weights under their Hugging Face names. Each bucket becomes one file.
        config: The model's Hugging Face config.
        dtype: That of the weights that are not quantised.
        format: How the others are stored.
        source: The folder whose tokenizer goes with the model.

    Raises:
        OSError: A file cannot be written.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as temporary:
        staging = Path(temporary)
        names = _write_weights(staging, buckets, format)
        _write_config(staging, config, dtype, format, names)
        if source is not None:
            copy_companions(source, staging)

        earlier_weights = {folder / SINGLE_FILE, folder / INDEX_FILE}
        earlier_weights.update(folder.glob("model-[0-9]*.safetensors"))
        written = set()
        for staged in list(staging.iterdir()):
            written.add(staged.replace(folder / staged.name))
        # Files of an earlier, larger save would otherwise be loaded beside the new ones.
        for leftover in earlier_weights - written:
            leftover.unlink(missing_ok=True)


def copy_companions(source: Path, target: Path) -> None:
    """Copy a model's tokenizer and generation settings."""
    for pattern in COMPANIONS:
        for file in source.glob(pattern):
            shutil.copyfile(file, target / file.name)


def _write_weights(
    folder: Path, buckets: Iterable[Mapping[str, Tensor | Quantized]], format: FolderFormat | None
) -> list[str]:
    """Returns the names of all stored tensors."""
    file_of_weight: dict[str, str] = {}
    total_bytes = 0
    for number, bucket in enumerate(buckets, 1):
        tensors = _stored_tensors(bucket, format)
        file = f"model-{number:05}.safetensors"
        try:
            save_file(tensors, folder / file, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write to {folder.parent}: {error}") from error
        file_of_weight |= dict.fromkeys(tensors, file)
        total_bytes += sum(tensor.nbytes for tensor in tensors.values())

    files = set(file_of_weight.values())
    if len(files) == 1:
        (folder / files.pop()).rename(folder / SINGLE_FILE)
    else:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": file_of_weight}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))
    return list(file_of_weight)


def _stored_tensors(
    bucket: Mapping[str, Tensor | Quantized], format: FolderFormat | None
) -> dict[str, Tensor]:
    tensors = {}
    for name, weight in bucket.items():
        if isinstance(weight, Tensor):
            tensors[name] = weight.cpu()
            continue
        assert format is not None
        for suffix, tensor in zip(format.suffixes, weight.tensors, strict=True):
            tensors[name + suffix] = tensor.cpu()
    return tensors


def _write_config(
    folder: Path, config: Any, dtype: torch.dtype, format: FolderFormat | None, stored: list[str]
) -> None:
    config = copy.deepcopy(config)
    config.dtype = dtype
    config.get_text_config().dtype = dtype
    # The model may have been loaded from FP8, which says nothing of how it is saved.
    vars(config).pop("quantization_config", None)
    if format is not None:
        config.quantization_config = _quantization_config(format, _plain_matrices(config, stored))
    config.save_pretrained(folder)


def _quantization_config(format: FolderFormat, skipped: list[str]) -> dict[str, Any]:
    if format.packing is None:
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            # Servers read the first of these, and transformers the second.
            "ignored_layers": skipped,
            "modules_to_not_convert": skipped,
        }
    scheme = json.loads(formats.scheme(format.weights).model_dump_json())
    return {
        "quant_method": "compressed-tensors",
        "format": format.packing,
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": skipped,
    }


def _plain_matrices(config: Any, stored: list[str]) -> list[str]:
    """The modules that a loader must not take for quantised: the head, routers and the like."""
    names = family_of(config).names
    kept = [fused for fused in names.layer.values() if fused.keeps_precision]
    endings = tuple(f".{module}" for fused in kept for module in fused.modules)
    modules = [names.lm_head.removesuffix(".weight")]
    for name in stored:
        module, kind = name.rsplit(".", 1)
        is_in_encoder = names.encoder_prefix is not None and name.startswith(names.encoder_prefix)
        if kind == "weight" and (is_in_encoder or module.endswith(endings)):
            modules.append(module)
    return modules
