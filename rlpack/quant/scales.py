"""Per-tensor FP8 scales, expanded to one for each expert and output channel."""

import math
from collections.abc import Sequence

from torch import Tensor

from rlpack.errors import InputError


def expand_scales(scale: Tensor, shape: Sequence[int], name: str = "the weight") -> Tensor:
    """Give each output channel of a weight its scale.

    Args:
        scale: One value for all. Or, for each expert, one value, two (for the halves of a fused
            gate and up projection), or one for each channel.
        shape: The weight's [..., out, in]. For the input scale of each expert, (experts, 1, 1).
        name: What an error message calls the weight.

    Returns:
        fp32 [..., out].

    Raises:
        InputError: The scales have none of those shapes.
    """
    *experts, channels, _ = shape
    if scale.numel() == 1:
        return scale.float().reshape(()).expand(*experts, channels).contiguous()

    parts = scale.numel() // math.prod(experts)
    fits_experts = list(scale.shape[: len(experts)]) == experts
    fits_channels = parts in (1, 2, channels) and channels % parts == 0
    if not (fits_experts and fits_channels):
        raise InputError(
            f"scales of shape {tuple(scale.shape)} do not fit {name} of shape {tuple(shape)}"
        )
    return scale.float().reshape(*experts, parts).repeat_interleave(channels // parts, -1)
