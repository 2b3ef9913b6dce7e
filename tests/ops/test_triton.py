"""The Triton kernels without a GPU: interpreted beside their CPU twins, and compiled for sm_90."""

import os
import sys

import torch

from rlpack.ops import fp8_blocks, softmax_rows
from tests.gpu_on_cpu.process import PEERS, linux_only, second_python

pytestmark = linux_only


def compare(device="cpu"):
    torch.manual_seed(0)
    compare_softmax_rows(device, torch.float32, tolerance=1e-4)
    compare_softmax_rows(device, torch.bfloat16, tolerance=1e-2)
    x = values_that_need_no_rounding()
    for view in x, x.T, x.bfloat16():
        for block_rows in 1, 128:
            compare_quantizer(device, view, block_rows)


def compare_softmax_rows(device, dtype, tolerance):
    from rlpack.ops import triton_kernels

    logits = (4 * torch.randn(3, 9001) - 50).to(dtype)
    scale = torch.rand(3) + 0.5
    stats = softmax_rows.row_stats(logits, scale)
    actual = triton_kernels.row_stats(logits.to(device), scale.to(device))
    torch.testing.assert_close(actual.cpu(), stats, rtol=1e-4, atol=1e-5)

    top, total, _ = stats
    vectors = scale, top + total.log(), torch.randn(3), torch.randn(3)
    twin = logits.to(device, copy=True)
    softmax_rows.row_gradient(logits, *vectors)
    triton_kernels.row_gradient(twin, *(x.to(device) for x in vectors))
    torch.testing.assert_close(twin.cpu(), logits, rtol=tolerance, atol=1e-6)


def values_that_need_no_rounding():
    """The interpreter does not round to E4M3 as the hardware does."""
    exact = (torch.randn(256, 384) * 90).clamp(-448, 448).to(fp8_blocks.E4M3).float()
    exact[exact.abs() < 0.02] = 1
    # Every block and every group, in either direction, reaches the largest value.
    exact[:, ::128] = 448
    exact[::128] = -448
    scales = torch.tensor([[0.25, 0, 2], [8, 1, 0.5]])
    scaled = exact * scales.kron(torch.ones(128, 128))
    return scaled[:208, :336].contiguous()


def compare_quantizer(device, x, block_rows):
    from rlpack.ops import triton_kernels

    data, scale = triton_kernels.quantize_blocks(x.to(device), block_rows)
    expected_data, expected_scale = fp8_blocks.quantize_blocks(x, block_rows)
    assert data.is_contiguous()
    assert torch.equal(data.float().cpu(), expected_data.float())
    torch.testing.assert_close(scale.cpu(), expected_scale, rtol=1e-6, atol=0)


def compile_kernel(kernel, pointers, **constants):
    """The arguments between the pointers and the constants are integers."""
    import triton
    from triton.backends.compiler import GPUTarget

    from rlpack.ops.triton_kernels import WARPS

    signature = dict.fromkeys(kernel.arg_names, "i32")
    signature.update(zip(kernel.arg_names, pointers, strict=False))
    signature.update(dict.fromkeys(constants, "constexpr"))
    source = triton.compiler.ASTSource(kernel, signature, constants)
    return triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": WARPS}).asm["cubin"]


def compile_for_hopper():
    from rlpack.ops import triton_kernels as kernels

    columns = kernels.COLUMNS
    quantizer_pointers = ["*bf16", "*fp8e4nv", "*fp32"]
    return [
        compile_kernel(
            kernels._row_stats, ["*bf16", "*fp32", "*fp32"], width=151936, COLUMNS=columns
        ),
        compile_kernel(kernels._row_gradient, ["*bf16"] + ["*fp32"] * 4, COLUMNS=columns),
        compile_kernel(
            kernels._quantize, quantizer_pointers, ROWS=kernels.ROWS_OF_GROUPS, SQUARE=False
        ),
        compile_kernel(kernels._quantize, quantizer_pointers, ROWS=128, SQUARE=True),
    ]


def prepare(cache, interpret):
    """Triton reads its mode on import. `make peers` installs it."""
    sys.path.append(str(PEERS))
    os.environ["TRITON_CACHE_DIR"] = str(cache)
    os.environ["TRITON_INTERPRET"] = str(int(interpret))


def test_the_interpreted_kernels_equal_their_cpu_twins(tmp_path):
    with second_python(prepare, tmp_path, True) as call:
        call(compare)


def test_the_kernels_compile_for_hopper(tmp_path):
    with second_python(prepare, tmp_path, False) as call:
        assert all(call(compile_for_hopper))
