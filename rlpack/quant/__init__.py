"""Low-precision weight formats: FP8 in 128x128 blocks, MXFP8, MXFP4 and NVFP4."""

from rlpack.quant.formats import FORMATS, Quantized, quantize, skeleton
from rlpack.quant.scales import expand_scales

__all__ = ["FORMATS", "Quantized", "expand_scales", "quantize", "skeleton"]
