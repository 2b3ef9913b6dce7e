"""Quantise [..., out, in] weights. Leading axes are stacked experts, each quantised by itself.

The scales of the MX and NVFP4 formats come from compressed-tensors, whose checkpoints servers
read. Elements are rounded here, a tile of rows at a time, so the work needs little memory.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlpack.ops.fp8_blocks import BLOCK, E4M3, E4M3_MAX, quantize_blocks, scale_blocks, widen
from rlpack.packing.spec import round_up

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E8M0_ONE = 127


class Format(NamedTuple):
    block: tuple[int, int]
    bits: int
    scale_dtype: torch.dtype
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
    format: str
    data: Tensor
    """E4M3 [..., out, in], or uint8 [..., out, in / 2] with two E2M1 values a byte, the first in the low bits."""
    scale: Tensor
    """One a block: fp32, an E8M0 byte b meaning 2^(b - 127), or E4M3."""
    global_scale: Tensor | None = None
    """NVFP4 only, fp32 [..., 1]: the block scales are divided by it."""

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in (self.data, self.scale, self.global_scale) if x is not None]

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.tensors)

    def to(self, device: torch.device | str) -> "Quantized":
        return Quantized(self.format, *(x.to(device) for x in self.tensors))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        block, bits = FORMATS[self.format][:2]
        out = self.data.new_empty(
            *self.data.shape[:-1], self.data.shape[-1] * 8 // bits, dtype=dtype
        )
        signed = torch.tensor([*E2M1, *(-x for x in E2M1)], device=out.device)
        pairs = torch.cartesian_prod(signed, signed).flip(1)  # the two values of each FP4 byte
        for rows, blocks in _tiles(out, block[0]):
            data, scale = self.data[..., rows, :], self.scale[..., blocks, :].float()
            values = (
                widen(data)
                if bits == 8
                else torch.nn.functional.embedding(data.int(), pairs).flatten(-2)
            )
            if self.scale.dtype == torch.uint8:
                scale = (scale - E8M0_ONE).exp2()
            if self.global_scale is not None:
                scale = scale / self.global_scale[..., None]
            out[..., rows, :] = scale_blocks(values, scale, block)
        return out


def _tiles(weight: Tensor, block_rows: int) -> Iterator[tuple[slice, slice]]:
    """Bands of whole blocks that fit a cache: their rows, and their rows of scales."""
    if weight.numel():
        count = weight.shape[-2]
        step = round_up(
            max(2 ** (26 if weight.is_cuda else 19) * count // weight.numel(), 1), block_rows
        )
        for start in range(0, count, step):
            yield (
                slice(start, start + step),
                slice(start // block_rows, (start + step) // block_rows),
            )


def _check_format(format: str) -> None:
    if format not in FORMATS:
        raise ValueError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")


def skeleton(
    shape: Sequence[int], format: str, device: Any = None, name: str = "the weight"
) -> Quantized:
    """A weight of zeros with every scale 1: valid before any weights arrive."""
    _check_format(format)
    (block_rows, block_columns), bits, scale_dtype, _ = FORMATS[format]
    if len(shape) < 2 or (block_rows == 1 and shape[-1] % block_columns):
        whole = f" with in a multiple of {block_columns}" * (block_rows == 1)
        raise ValueError(
            f"{name} has shape {tuple(shape)}, but {format} needs [..., out, in]{whole}"
        )
    *experts, rows, columns = shape
    blocks = (*experts, -(-rows // block_rows), -(-columns // block_columns))
    return Quantized(
        format,
        torch.zeros(
            *experts,
            rows,
            columns * bits // 8,
            dtype=E4M3 if bits == 8 else torch.uint8,
            device=device,
        ),
        torch.full(
            blocks, E8M0_ONE if scale_dtype == torch.uint8 else 1, dtype=scale_dtype, device=device
        ),
        torch.ones(*experts, 1, device=device) if format == "nvfp4" else None,
    )


def largest(x: Tensor) -> Tensor:
    """max|x| in fp32 with no temporary. It is NaN or infinite if any entry is."""
    return (
        torch.maximum(x.amax(), -x.amin()).float()
        if x.numel()
        else x.new_zeros((), dtype=torch.float32)
    )


def refuse_non_finite(name: str, magnitude: float | Tensor) -> None:
    if not float(magnitude) < float("inf"):
        raise ValueError(f"{name} is not finite: it holds {float(magnitude)}")


@torch.no_grad()
def quantize(
    weight: Tensor, format: str, *, name: str = "the weight", amax: float | None = None
) -> Quantized:
    """Any strided view gives the same bytes as its contiguous copy, and the results are contiguous.

    `name` is for error messages. `amax` sets NVFP4's global scale, for weights that must share one.
    """
    out = skeleton(weight.shape, format, weight.device, name)
    if not weight.is_floating_point() or weight.itemsize == 1:
        raise ValueError(
            f"{name} must be in a floating-point type of 16 bits or more, got {weight.dtype}"
        )
    if weight.dim() > 2:
        for index, expert in enumerate(weight):
            for whole, part in zip(
                out.tensors, quantize(expert, format, name=name, amax=amax).tensors, strict=True
            ):
                whole[index] = part
        return out
    refuse_non_finite(name, magnitude := largest(weight))
    if out.global_scale is not None:
        out.global_scale.copy_(nvfp4_global_scale(float(magnitude) if amax is None else amax))
    block_rows = FORMATS[format].block[0]
    for rows, blocks in _tiles(weight, block_rows):
        tile = weight[rows]
        parts = (
            quantize_blocks(tile, BLOCK)
            if block_rows > 1
            else _groups(tile, format, out.global_scale)
        )
        out.data[rows], out.scale[blocks] = parts
    return out


def nvfp4_global_scale(amax: float) -> Tensor:
    from compressed_tensors.quantization.utils import generate_gparam

    return generate_gparam(torch.tensor(-amax), torch.tensor(amax))


@functools.cache
def scheme(format: str) -> Any:
    """compressed-tensors' description of the format, for all linear layers."""
    from compressed_tensors.quantization import preset_name_to_scheme

    return preset_name_to_scheme(FORMATS[format].preset, ["Linear"])


def _groups(tile: Tensor, format: str, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    from compressed_tensors.quantization.utils import calculate_qparams

    groups = tile.float().contiguous().unflatten(1, (-1, FORMATS[format].block[1]))
    magnitude = groups.abs()
    top = magnitude.amax(2)
    scale, _ = calculate_qparams(-top, top, scheme(format).weights, global_scale)
    divisor = (scale if global_scale is None else scale / global_scale)[..., None]
    stored = scale.log2().round() + E8M0_ONE if global_scale is None else scale
    if FORMATS[format].bits == 8:
        return torch.div(groups, divisor, out=magnitude).clamp_(-E4M3_MAX, E4M3_MAX).flatten(
            1
        ), stored
    # E2M1 steps by 1/2 up to 2, by 1 up to 4 and by 2 beyond. Each line rounds ties to the even code.
    a = magnitude.div_(divisor)
    code = torch.minimum((2 * a).round_(), a.round().add_(2)).clamp_(max=7)
    code = torch.minimum(code, a.mul_(0.5).round_().add_(4), out=code).to(torch.uint8)
    pairs = code.add_(groups.signbit(), alpha=8).flatten(1).view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8), stored
