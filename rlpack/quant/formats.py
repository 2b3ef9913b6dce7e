"""Quantise [..., out, in] weights. Leading axes are stacked experts, each quantised by itself.

The scales of the MX and NVFP4 formats come from compressed-tensors, whose checkpoints servers
read. It is imported on first use, since it loads transformers. Elements are rounded here, a tile
of rows at a time, so the work needs little memory.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlpack.errors import InputError
from rlpack.ops.fp8_blocks import BLOCK, E4M3, E4M3_MAX, quantize_blocks, scale_blocks, widen
from rlpack.packing.spec import round_up
from rlpack.quant import e2m1

E8M0_ONE = 127
"""An E8M0 byte b means 2^(b - 127)."""

CPU_TILE_ELEMENTS = 2**19
"""Few enough to stay in the cache."""

GPU_TILE_ELEMENTS = 2**26
"""Enough to hide the cost of launching kernels."""


class Format(NamedTuple):
    """How a format stores a weight."""

    block: tuple[int, int]
    """The rows and columns that share a scale."""
    bits: int
    """Of an element: 8 for E4M3, 4 for E2M1."""
    scale_dtype: torch.dtype
    """uint8 stands for E8M0."""
    preset: str
    """compressed-tensors' name for it."""


FORMATS = {
    "fp8_block": Format((BLOCK, BLOCK), 8, torch.float32, "FP8_BLOCK"),
    "mxfp8": Format((1, 32), 8, torch.uint8, "MXFP8A16"),
    "mxfp4": Format((1, 32), 4, torch.uint8, "MXFP4A16"),
    "nvfp4": Format((1, 16), 4, E4M3, "NVFP4A16"),
}


@dataclass(frozen=True, eq=False)
class Quantized:
    """A weight of shape [..., out, in] in one of `FORMATS`."""

    format: str
    data: Tensor
    """E4M3 [..., out, in], or uint8 [..., out, in / 2] with two E2M1 values in a byte."""
    scale: Tensor
    """One for each block: fp32, an E8M0 byte b meaning 2^(b - 127), or E4M3."""
    global_scale: Tensor | None = None
    """NVFP4 only, fp32 [..., 1]: the block scales are divided by it."""

    @property
    def tensors(self) -> list[Tensor]:
        """The data, the scales and, if there is one, the global scale."""
        return [x for x in (self.data, self.scale, self.global_scale) if x is not None]

    @property
    def nbytes(self) -> int:
        """The size of all its tensors."""
        return sum(x.nbytes for x in self.tensors)

    def to(self, device: torch.device | str) -> "Quantized":
        """Return the same weight on `device`."""
        return Quantized(self.format, *(x.to(device) for x in self.tensors))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the [..., out, in] weight, computed in fp32 and stored as `dtype`."""
        layout = FORMATS[self.format]
        *leading, row_bytes = self.data.shape
        out = self.data.new_empty(*leading, row_bytes * 8 // layout.bits, dtype=dtype)
        byte_values = e2m1.byte_values(out.device)
        for rows, scale_rows in _tiles(out, layout.block[0]):
            data = self.data[..., rows, :]
            values = widen(data) if layout.bits == 8 else e2m1.unpack(data, byte_values)
            out[..., rows, :] = scale_blocks(values, self._factors(scale_rows), layout.block)
        return out

    def _factors(self, scale_rows: slice) -> Tensor:
        """What the elements of these rows of blocks are multiplied by, in fp32."""
        scale = self.scale[..., scale_rows, :].float()
        if self.scale.dtype == torch.uint8:
            scale = (scale - E8M0_ONE).exp2()
        if self.global_scale is not None:
            scale = scale / self.global_scale[..., None]
        return scale


def skeleton(
    shape: Sequence[int], format: str, device: Any = None, name: str = "the weight"
) -> Quantized:
    """Make a weight of zeros with every scale 1, which is valid before any weights arrive.

    Args:
        shape: The unquantised [..., out, in].
        format: One of `FORMATS`.
        device: Where its tensors go.
        name: What an error message calls the weight.

    Returns:
        The weight, with contiguous tensors.

    Raises:
        InputError: The format is unknown, or cannot hold this shape.
    """
    if format not in FORMATS:
        raise InputError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
    layout = FORMATS[format]
    block_rows, block_columns = layout.block
    whole_blocks_only = block_rows == 1
    if len(shape) < 2 or (whole_blocks_only and shape[-1] % block_columns):
        needed = "[..., out, in]"
        if whole_blocks_only:
            needed += f" with in a multiple of {block_columns}"
        raise InputError(f"{name} has shape {tuple(shape)}, but {format} needs {needed}")

    *experts, rows, columns = shape
    data_shape = (*experts, rows, columns * layout.bits // 8)
    data_dtype = E4M3 if layout.bits == 8 else torch.uint8
    data = torch.zeros(data_shape, dtype=data_dtype, device=device)

    scale_shape = (*experts, math.ceil(rows / block_rows), math.ceil(columns / block_columns))
    one = E8M0_ONE if layout.scale_dtype == torch.uint8 else 1
    scale = torch.full(scale_shape, one, dtype=layout.scale_dtype, device=device)

    global_scale = torch.ones(*experts, 1, device=device) if format == "nvfp4" else None
    return Quantized(format, data, scale, global_scale)


@torch.no_grad()
def quantize(
    weight: Tensor, format: str, *, name: str = "the weight", amax: float | None = None
) -> Quantized:
    """Quantise a weight. Any strided view gives the same bytes as its contiguous copy.

    Args:
        weight: [..., out, in], in a floating-point type of 16 bits or more.
        format: One of `FORMATS`.
        name: What an error message calls the weight.
        amax: The magnitude that sets NVFP4's global scale, for weights that must share one.
            By default each matrix's own largest.

    Returns:
        The weight on the same device, with contiguous tensors.

    Raises:
        InputError: The format is unknown, or the weight has the wrong shape or type, or is not
            finite.
    """
    out = skeleton(weight.shape, format, weight.device, name)
    if not weight.is_floating_point() or weight.itemsize == 1:
        raise InputError(
            f"{name} must be in a floating-point type of 16 bits or more, got {weight.dtype}"
        )
    _fill(out, weight, name, amax)
    return out


def _fill(out: Quantized, weight: Tensor, name: str, amax: float | None) -> None:
    if weight.dim() > 2:
        for index, expert in enumerate(weight):
            views = [tensor[index] for tensor in out.tensors]
            _fill(Quantized(out.format, *views), expert, name, amax)
        return

    magnitude = float(largest(weight))
    refuse_non_finite(name, magnitude)
    if out.global_scale is not None:
        out.global_scale.copy_(nvfp4_global_scale(magnitude if amax is None else amax))

    block_rows = FORMATS[out.format].block[0]
    for rows, scale_rows in _tiles(weight, block_rows):
        if block_rows == 1:
            data, scale = _quantize_groups(weight[rows], out.format, out.global_scale)
        else:
            data, scale = quantize_blocks(weight[rows], block_rows)
        out.data[rows] = data
        out.scale[scale_rows] = scale


def _quantize_groups(
    tile: Tensor, format: str, global_scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The data and scales of an MX or NVFP4 tile. Storing them casts them to their dtypes."""
    from compressed_tensors.quantization.utils import calculate_qparams

    layout = FORMATS[format]
    groups = tile.float().contiguous().unflatten(1, (-1, layout.block[1]))
    magnitude = groups.abs()
    top = magnitude.amax(2)
    scale, _ = calculate_qparams(-top, top, scheme(format).weights, global_scale)
    if global_scale is None:
        divisor = scale
        stored_scale = scale.log2().round() + E8M0_ONE
    else:
        divisor = scale / global_scale
        stored_scale = scale

    if layout.bits == 8:
        scaled = torch.div(groups, divisor[..., None], out=magnitude)  # reuses its memory
        scaled.clamp_(-E4M3_MAX, E4M3_MAX)
        return scaled.flatten(1), stored_scale
    magnitude.div_(divisor[..., None])
    return e2m1.pack(magnitude.flatten(1), groups.signbit().flatten(1)), stored_scale


def _tiles(weight: Tensor, block_rows: int) -> Iterator[tuple[slice, slice]]:
    """Bands of whole blocks: their rows, and their rows of scales."""
    if weight.numel() == 0:
        return
    rows = weight.shape[-2]
    tile_elements = GPU_TILE_ELEMENTS if weight.is_cuda else CPU_TILE_ELEMENTS
    rows_that_fit = tile_elements * rows // weight.numel()
    step = round_up(max(rows_that_fit, 1), block_rows)
    for start in range(0, rows, step):
        stop = start + step
        yield slice(start, stop), slice(start // block_rows, stop // block_rows)


def largest(x: Tensor) -> Tensor:
    """Return max|x| as an fp32 scalar, with no temporary. It is not finite if any entry is not."""
    if x.numel() == 0:
        return x.new_zeros((), dtype=torch.float32)
    return torch.maximum(x.amax(), -x.amin()).float()


def refuse_non_finite(name: str, magnitude: float | Tensor) -> None:
    """Raise InputError, naming the weight, if its `largest` magnitude is NaN or infinite."""
    if not math.isfinite(magnitude):
        raise InputError(f"{name} is not finite: it holds {float(magnitude)}")


def nvfp4_global_scale(amax: float) -> Tensor:
    """Return the fp32 [1] global scale of a weight whose largest magnitude is `amax`."""
    from compressed_tensors.quantization.utils import generate_gparam

    return generate_gparam(torch.tensor(-amax), torch.tensor(amax))


@functools.cache
def scheme(format: str) -> Any:
    """Return compressed-tensors' `QuantizationScheme` of a format, for all linear layers."""
    from compressed_tensors.quantization import preset_name_to_scheme

    return preset_name_to_scheme(FORMATS[format].preset, ["Linear"])
