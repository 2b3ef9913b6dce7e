"""The Triton kernels without a GPU: interpreted beside their CPU twins, and compiled for sm_90."""

import os
import sys
from unittest import mock

import pytest
import torch

from rlpack.ops import attention, fp8_blocks, softmax_rows
from tests.gpu_on_cpu.process import PEERS, linux_only, second_python
from tests.ops import test_attention

pytestmark = linux_only
SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}


def compare(device="cpu"):
    torch.manual_seed(0)
    compare_softmax_rows(device, torch.float32, tolerance=1e-4)
    compare_softmax_rows(device, torch.bfloat16, tolerance=1e-2)
    compare_softmax_rows(device, torch.float32, tolerance=1e-3, cap=60.0)
    x = values_that_need_no_rounding()
    for view in x, x.T, x.bfloat16():
        for block_rows in 1, 128:
            compare_quantizer(device, view, block_rows)


def compare_softmax_rows(device, dtype, tolerance, cap=None):
    from rlpack.ops import triton_kernels

    logits = (4 * torch.randn(3, 9001) - 50).to(dtype)
    scale = torch.rand(3) + 0.5
    stats = softmax_rows.row_stats(logits, scale, cap)
    actual = triton_kernels.row_stats(logits.to(device), scale.to(device), cap)
    torch.testing.assert_close(actual.cpu(), stats, rtol=1e-4, atol=1e-5)

    top, total, _ = stats
    vectors = scale, top + total.log(), torch.randn(3), torch.randn(3)
    twin = logits.to(device, copy=True)
    softmax_rows.row_gradient(logits, *vectors, cap)
    triton_kernels.row_gradient(twin, *(x.to(device) for x in vectors), cap)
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
            kernels._row_stats, ["*bf16", "*fp32", "*fp32"], width=151936, COLUMNS=columns, CAP=30.0
        ),
        compile_kernel(kernels._row_gradient, ["*bf16"] + ["*fp32"] * 4, COLUMNS=columns, CAP=None),
        compile_kernel(
            kernels._quantize, quantizer_pointers, ROWS=kernels.ROWS_OF_GROUPS, SQUARE=False
        ),
        compile_kernel(kernels._quantize, quantizer_pointers, ROWS=128, SQUARE=True),
    ]


def with_loop_bounds(interpreter):
    stock = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        stock(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    return patch


def interpret_attention(name, seed):
    from triton.runtime import interpreter

    from rlpack.ops.attention import by_tiles

    with (
        # The interpreter's loop bounds are arrays of one number, which NumPy 2.4 will not convert.
        mock.patch.object(interpreter, "_patch_lang_tensor", with_loop_bounds(interpreter)),
        mock.patch.object(attention, "_kernel_for", return_value=by_tiles),
        mock.patch.object(by_tiles, "_shared_bytes", return_value=by_tiles.HOPPER_SHARED_BYTES),
    ):
        test_attention.check(seed, test_attention.LAYERS[name], step=40)


def most_shared_bytes(capability, width, dtype):
    """Compile both passes of attention for a GPU, and return the most that a kernel needs."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    from rlpack.ops.attention import by_tiles

    gpu = mock.Mock()
    gpu.get_current_device.return_value = capability
    gpu.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.set_active(gpu)
    compiled = []

    def only_compile(kernel, grid):
        return lambda *args, **options: compiled.append(kernel.warmup(*args, grid=grid, **options))

    runs = test_attention.LAYERS["sliding"].runs(test_attention.random_index(0, step=40))
    inputs = [torch.zeros(len(runs.queries), heads, width, dtype=dtype) for heads in (4, 2, 2)]
    with (
        mock.patch.object(JITFunction, "__getitem__", only_compile),
        mock.patch.object(attention, "_kernel_for", return_value=by_tiles),
        mock.patch.object(by_tiles, "_shared_bytes", return_value=SHARED_BYTES[capability]),
    ):
        inputs[0].requires_grad_()
        attention.attention(*inputs, runs, cap=30.0).sum().backward()
    assert len(compiled) == 3
    return max(kernel.metadata.shared for kernel in compiled)


def prepare(cache, interpret):
    """Triton reads its mode on import. `make peers` installs it."""
    sys.path.append(str(PEERS))
    os.environ["TRITON_CACHE_DIR"] = str(cache)
    os.environ["TRITON_INTERPRET"] = str(int(interpret))


def test_the_interpreted_kernels_equal_their_cpu_twins(tmp_path):
    with second_python(prepare, tmp_path, True) as call:
        call(compare)
        call(interpret_attention, "plain", 1)
        call(interpret_attention, "chunked", 0)
        call(interpret_attention, "narrow values", 3)


def test_the_kernels_compile_for_hopper(tmp_path):
    with second_python(prepare, tmp_path, False) as call:
        assert all(call(compile_for_hopper))


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_attention_fits_each_gpus_shared_memory(capability, tmp_path):
    heads = [(128, torch.bfloat16), (256, torch.bfloat16), (64, torch.float32)]
    with second_python(prepare, tmp_path, False) as call:
        for width, dtype in heads:
            assert call(most_shared_bytes, capability, width, dtype) <= SHARED_BYTES[capability]
