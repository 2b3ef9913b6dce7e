"""The Triton kernels without a GPU: in the interpreter against their CPU twins, and compiled for sm_90."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rlpack.ops import fp8_blocks, softmax_rows

ROOT = Path(__file__).parents[2]


def compare(device="cpu"):
    from rlpack.ops import triton_kernels

    torch.manual_seed(0)
    for dtype, tolerance in (torch.float32, 1e-4), (torch.bfloat16, 1e-2):
        logits, scale = (4 * torch.randn(3, 9001) - 50).to(dtype), torch.rand(3) + 0.5
        stats = softmax_rows.row_stats(logits, scale)
        actual = triton_kernels.row_stats(logits.to(device), scale.to(device))
        torch.testing.assert_close(actual.cpu(), stats, rtol=1e-4, atol=1e-5)
        vectors, twin = (
            (scale, stats[0] + stats[1].log(), *torch.randn(2, 3)),
            logits.to(device, copy=True),
        )
        softmax_rows.row_gradient(logits, *vectors)
        triton_kernels.row_gradient(twin, *(x.to(device) for x in vectors))
        torch.testing.assert_close(twin.cpu(), logits, rtol=tolerance, atol=1e-6)

    # The interpreter does not round to E4M3 as the hardware does, so these values need no rounding.
    exact = (torch.randn(256, 384) * 90).clamp(-448, 448).to(fp8_blocks.E4M3).float()
    exact[exact.abs() < 0.02], exact[:, ::128], exact[::128] = 1, 448, -448
    x = (exact * torch.tensor([[0.25, 0, 2], [8, 1, 0.5]]).kron(torch.ones(128, 128))).abs()[
        :208, :336
    ] * exact[:208, :336].sign()
    for view in x, x.T, x.bfloat16():
        for rows in 1, 128:
            actual, expected = (
                triton_kernels.quantize_blocks(view.to(device), rows),
                fp8_blocks.quantize_blocks(view, rows),
            )
            assert actual[0].is_contiguous() and torch.equal(
                actual[0].float().cpu(), expected[0].float()
            )
            torch.testing.assert_close(actual[1].cpu(), expected[1], rtol=1e-6, atol=0)


def compile_for_hopper():
    import triton
    from triton.backends.compiler import GPUTarget

    from rlpack.ops import triton_kernels as kernels

    for kernel, pointers, constants in [
        (
            kernels._row_stats,
            ["*bf16", "*fp32", "*fp32"],
            {"width": 151936, "COLUMNS": kernels.COLUMNS},
        ),
        (kernels._row_gradient, ["*bf16", *["*fp32"] * 4], {"COLUMNS": kernels.COLUMNS}),
        (kernels._quantize, ["*bf16", "*fp8e4nv", "*fp32"], {"ROWS": 64, "SQUARE": False}),
        (kernels._quantize, ["*bf16", "*fp8e4nv", "*fp32"], {"ROWS": 128, "SQUARE": True}),
    ]:
        types = (
            pointers
            + ["i32"] * (len(kernel.arg_names) - len(pointers) - len(constants))
            + ["constexpr"] * len(constants)
        )
        source = triton.compiler.ASTSource(
            kernel, dict(zip(kernel.arg_names, types, strict=True)), constants
        )
        assert triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8}).asm["cubin"]


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")
@pytest.mark.parametrize("check", ["compare", "compile_for_hopper"])
def test_without_a_gpu(check, tmp_path):
    """In a process of its own, since Triton reads its mode on import. `make peers` installs it."""
    environment = {
        "TRITON_INTERPRET": str(int(check == "compare")),
        "TRITON_CACHE_DIR": str(tmp_path),
    }
    code = f"import sys; sys.path.append('.peers'); from tests.ops import test_triton; test_triton.{check}()"
    result = subprocess.run(
        [sys.executable, "-c", code],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
