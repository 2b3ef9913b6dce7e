"""Per-tensor FP8 scales, expanded to one for each expert and output channel."""

import math
from collections.abc import Sequence

from torch import Tensor


def expand_scales(scale: Tensor, shape: Sequence[int], name: str = "the weight") -> Tensor:
    """fp32 [..., out] scales for a weight of shape [..., out, in].

    `scale` holds one value for all, or for each expert one, two (a fused gate and up projection:
    one for each half) or one a channel. For the input scale of each expert, pass (experts, 1, 1).
    """
    *experts, channels, _ = shape
    count = math.prod(experts)
    if scale.numel() == 1:
        return scale.float().reshape(()).expand(*experts, channels).contiguous()
    parts = scale.numel() // count
    if (
        tuple(scale.shape[: len(experts)]) != tuple(experts)
        or parts not in (1, 2, channels)
        or channels % parts
    ):
        raise ValueError(
            f"scales of shape {tuple(scale.shape)} do not fit {name} of shape {tuple(shape)}"
        )
    return scale.float().reshape(*experts, parts).repeat_interleave(channels // parts, -1)
