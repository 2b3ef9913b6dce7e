"""Quantising beside compressed-tensors and torchao, and each format's error on SmolLM2."""

import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import peers, workloads
from benchmarks.measure import header, row, seconds
from rlpack import Actor
from rlpack.quant import FORMATS, quantize
from tests import reference
from tests.quant.test_formats import compressed_tensors

TEXT = (
    "A train leaves the station at nine and travels sixty miles each hour. A second train leaves "
    "an hour later on the same track and travels eighty miles each hour. The first train is sixty"
    " miles ahead when the second one starts, and the gap shrinks by twenty miles each hour, so "
    "the second train catches up after three hours, at one o'clock."
)


def errors():
    ids = AutoTokenizer.from_pretrained(workloads.SMOL)(TEXT, return_tensors="pt").input_ids
    batch, actor = (
        (ids, torch.ones_like(ids), torch.ones_like(ids)),
        Actor.from_pretrained(workloads.SMOL),
    )
    exact = reference.log_probs(
        AutoModelForCausalLM.from_pretrained(workloads.SMOL, dtype=torch.float32), *batch
    )[0]
    header("Format", "Mean log-prob error", "Read by")
    for format in "fp8_block", "fp8_block_ct", "mxfp8", "mxfp4", "nvfp4":
        with tempfile.TemporaryDirectory() as folder:
            actor.save_pretrained(folder, format, dtype=torch.bfloat16)
            try:
                scores, reader = (
                    reference.log_probs(reference.load_quantized(folder), *batch)[0],
                    "transformers",
                )
            except (ValueError, RuntimeError) as error:
                scores, reader = (
                    Actor.from_pretrained(folder).log_probs(*batch).log_probs,
                    f"rlpack; {error!s:.60}",
                )
            row(format, f"{(scores - exact)[:, 1:].abs().mean():.3f}", reader)


def speed():
    sys.path.append(str(peers.FOLDER))
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor
    from torchao.quantization import quant_primitives as primitives

    def fp8(w):
        return primitives._quantize_affine_float8(w, primitives._choose_scale_float8(w, [128, 128]))

    torchao = {
        "fp8_block": fp8,
        "mxfp8": lambda w: mx_tensor.to_mx(w, torch.float8_e4m3fn, 32),
        "mxfp4": lambda w: mx_tensor.to_mx(w, torch.float4_e2m1fn_x2, 32),
        "nvfp4": lambda w: nvfp4_tensor.nvfp4_quantize(
            w, 16, nvfp4_tensor.per_tensor_amax_to_scale(w.abs().max())
        ),
    }
    header("bf16 weight: speed over compressed-tensors, torchao", *FORMATS)
    for shape in (1536, 640), (6144, 2048):
        w, cells = torch.randn(shape).bfloat16(), []
        for f in FORMATS:
            ours, *theirs = seconds(
                *(
                    lambda g=g, w=w, f=f: g(w, f)
                    for g in (quantize, compressed_tensors, lambda w, f: torchao[f](w))
                )
            )
            cells.append(", ".join(f"{t / ours:.1f}x" for t in theirs) + f" ({ours * 1e3:.0f} ms)")
        row(shape, *cells)


if __name__ == "__main__":
    with torch.no_grad():
        errors()
        speed()
