"""E4M3 with one fp32 scale a block: x is about data * scale, with scale = max|x| / 448."""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128
E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
SMALLEST_SCALE = 1e-30
"""Keeps a block of tiny values from being divided by a scale that has underflowed to 0."""


def quantize_blocks(x: Tensor, block_rows: int) -> tuple[Tensor, Tensor]:
    """Quantise a matrix in blocks of `block_rows` by 128. Blocks at its edges may be partial.

    Args:
        x: [M, K], with any strides.
        block_rows: 1 for activations and gradients, 128 for weights.

    Returns:
        E4M3 [M, K] data and fp32 [ceil(M / block_rows), ceil(K / 128)] scales, both contiguous.
        A block of zeros has scale 1.
    """
    rows, columns = x.shape
    padding = (0, -columns % BLOCK, 0, -rows % block_rows)
    padded = F.pad(x, padding) if any(padding) else x
    blocks = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, block_rows)).float()

    largest = blocks.abs().amax(3).amax(1)
    scale = (largest / E4M3_MAX).clamp(min=SMALLEST_SCALE)
    scale = torch.where(largest == 0, 1.0, scale)

    scaled = blocks / scale[:, None, :, None]
    # The division can round to just past 448, which torch 2.11 casts to NaN.
    scaled.clamp_(-E4M3_MAX, E4M3_MAX)
    data = scaled.to(E4M3).reshape(padded.shape)
    return data[:rows, :columns].contiguous(), scale.contiguous()


def widen(data: Tensor) -> Tensor:
    """Return E4M3 `data` of any shape as a new fp32 tensor."""
    if data.is_cuda:
        return data.float()
    # A CPU looks the 256 values up faster than it converts them.
    table = torch.arange(256, dtype=torch.uint8).view(E4M3).float()
    codes = data.reshape(-1).view(torch.uint8).int()
    return table.index_select(0, codes).view(data.shape)


def scale_blocks(values: Tensor, scale: Tensor, block: tuple[int, int]) -> Tensor:
    """Multiply each block by its scale, in place.

    Args:
        values: fp32 [..., M, K].
        scale: [..., ceil(M / block[0]), ceil(K / block[1])].
        block: The rows and columns of a whole block.

    Returns:
        `values`.
    """
    rows, columns = values.shape[-2:]
    block_rows, block_columns = block
    if block_rows > 1:
        scale = scale.repeat_interleave(block_rows, -2)[..., :rows, :]

    whole_count = columns // block_columns
    edge = whole_count * block_columns
    whole_blocks = values[..., :edge].unflatten(-1, (whole_count, block_columns))
    whole_blocks.mul_(scale[..., :whole_count, None])
    values[..., edge:].mul_(scale[..., -1:])
    return values
