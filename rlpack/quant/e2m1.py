"""E2M1, the 4-bit element of MXFP4 and NVFP4. A byte holds two, the first in its low bits."""

import torch
import torch.nn.functional as F
from torch import Tensor

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""What the low three bits of a code stand for."""

LARGEST_CODE = len(MAGNITUDES) - 1
SIGN_BIT = 8


def pack(magnitude: Tensor, negative: Tensor) -> Tensor:
    """Round to the nearest E2M1 value, and a tie to the even code.

    Args:
        magnitude: Contiguous fp32 [rows, columns], with an even number of columns. Overwritten.
        negative: bool [rows, columns], the signs.

    Returns:
        uint8 [rows, columns / 2].
    """
    # Values step by 1/2 up to 2, by 1 up to 4 and by 2 beyond. So the code is the least of three
    # lines, 2x, x + 2 and x / 2 + 4, each rounded. Working in place keeps a tile in the cache.
    code = (2 * magnitude).round_()
    by_ones = magnitude.round().add_(2)
    by_twos = magnitude.mul_(0.5).round_().add_(4)
    torch.minimum(code, by_ones, out=code)
    torch.minimum(code, by_twos, out=code)
    code.clamp_(max=LARGEST_CODE)

    nibbles = code.to(torch.uint8)
    nibbles.add_(negative, alpha=SIGN_BIT)
    # Read as a little-endian int16, a pair has its second code in bits 8 to 11.
    pairs = nibbles.view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8)


def byte_values(device: torch.device) -> Tensor:
    """Return the two values of each byte, as fp32 [256, 2] on `device`."""
    magnitudes = torch.tensor(MAGNITUDES, device=device)
    values = torch.cat([magnitudes, -magnitudes])
    return torch.cartesian_prod(values, values).flip(1)


def unpack(data: Tensor, table: Tensor) -> Tensor:
    """Read packed values.

    Args:
        data: uint8 [..., columns / 2].
        table: `byte_values` on the same device, which a caller makes once for many tiles.

    Returns:
        fp32 [..., columns].
    """
    return F.embedding(data.int(), table).flatten(-2)
