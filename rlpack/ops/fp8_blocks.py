"""E4M3 with one fp32 scale a block: x is about data * scale, with scale = max|x| / 448."""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128
E4M3, E4M3_MAX = torch.float8_e4m3fn, 448.0


def quantize_blocks(x: Tensor, block_rows: int) -> tuple[Tensor, Tensor]:
    """Quantise [M, K] in blocks of `block_rows` by 128. Edge blocks may be partial; an all-zero block has scale 1."""
    rows, columns = x.shape
    padding = (0, -columns % BLOCK, 0, -rows % block_rows)
    padded = F.pad(x, padding) if any(padding) else x
    blocks = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, block_rows)).float()
    largest = blocks.abs().amax(3).amax(1)
    scale = torch.where(largest == 0, 1.0, (largest / E4M3_MAX).clamp(min=1e-30))
    data = (blocks / scale[:, None, :, None]).clamp_(-E4M3_MAX, E4M3_MAX).to(E4M3)
    return data.reshape(padded.shape)[:rows, :columns].contiguous(), scale.contiguous()


def widen(data: Tensor) -> Tensor:
    """E4M3 to fp32. A CPU looks the 256 values up faster than it converts them."""
    if data.is_cuda:
        return data.float()
    table = torch.arange(256, dtype=torch.uint8).view(E4M3).float()
    return table.index_select(0, data.reshape(-1).view(torch.uint8).int()).view(data.shape)


def scale_blocks(values: Tensor, scale: Tensor, block: tuple[int, int]) -> Tensor:
    """Multiply each block of fp32 [..., M, K] values by its scale, in place."""
    rows, columns = values.shape[-2:]
    scale = scale.repeat_interleave(block[0], -2)[..., :rows, :] if block[0] > 1 else scale
    whole = columns // block[1]
    values[..., : whole * block[1]].unflatten(-1, (whole, block[1])).mul_(scale[..., :whole, None])
    values[..., whole * block[1] :].mul_(scale[..., -1:])
    return values
