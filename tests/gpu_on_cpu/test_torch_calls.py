"""rlpack's call of torch's FP8 product, against torch's own checks of its arguments."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

from rlpack.ops.fp8_blocks import quantize_blocks
from rlpack.ops.fp8_linear import scaled_mm_arguments


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("block_rows", [1, 128])
@pytest.mark.parametrize(
    ("rows", "inner", "columns"), [(128, 128, 128), (256, 640, 384), (48, 512, 128)]
)
def test_torch_accepts_the_fp8_product(rows, inner, columns, block_rows, dtype):
    """Whole blocks only: this check rounds the count of blocks down, and the CUDA kernel's up."""
    a = quantize_blocks(torch.ones(rows, inner), 1)
    b = quantize_blocks(torch.ones(columns, inner), block_rows)
    arguments = scaled_mm_arguments(a, b)

    with FakeTensorMode():
        on_gpu = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda:0")
            if isinstance(x, torch.Tensor)
            else x
            for x in arguments
        ]
        out = F.scaled_mm(*on_gpu, output_dtype=dtype)

    assert out.shape == (rows, columns)
    assert out.dtype == dtype
