"""CPU twins of the compiled functions that Transformer Engine's layers call.

They cover plain floats and `delayed` FP8, which is the recipe that has a state to get wrong.
Each takes its arguments in the order of `transformer_engine_torch`.
"""

import enum

import torch

DType = enum.IntEnum(
    "DType",
    [
        "kByte",
        "kInt32",
        "kFloat32",
        "kFloat16",
        "kBFloat16",
        "kFloat8E4M3",
        "kFloat8E5M2",
        "kFloat8E8M0",
        "kFloat4E2M1",
        "kFloat8UE5M3",
    ],
    start=0,
)
# The places of each product's tensors among a layer's scales.
FP8FwdTensors = enum.IntEnum(
    "FP8FwdTensors",
    [f"GEMM{gemm}_{role}" for gemm in (1, 2, 3) for role in ("INPUT", "WEIGHT", "OUTPUT")],
    start=0,
)
FP8BwdTensors = enum.IntEnum(
    "FP8BwdTensors",
    [f"GRAD_{role}{gemm}" for gemm in (1, 2, 3) for role in ("OUTPUT", "INPUT")],
    start=0,
)
NVTE_Fused_Attn_Backend = enum.IntEnum(
    "NVTE_Fused_Attn_Backend", ["NVTE_No_Backend", "NVTE_F16_arbitrary_seqlen", "NVTE_FP8"]
)
TORCH_DTYPES = {
    DType.kFloat32: torch.float32,
    DType.kBFloat16: torch.bfloat16,
    DType.kFloat8E4M3: torch.float8_e4m3fn,
    DType.kFloat8E5M2: torch.float8_e5m2,
}


def get_cudnn_version():
    return 9_10_00


def get_cublasLt_version():
    return 13_00_00


get_cublasLt_build_version = get_cublasLt_version


def get_num_cublas_streams():
    return 1


def _floats(x):
    return x.dequantize(dtype=torch.float32) if hasattr(x, "_fp8_dtype") else x.float()


def quantize(x, quantizer, out=None, skip=None):
    """Cast with the scale of earlier passes, and record this pass's largest magnitude."""
    if quantizer is None:
        return x
    fp8 = TORCH_DTYPES[int(quantizer.dtype)]
    limit = torch.finfo(fp8).max
    values = x.detach().float()
    if values.numel():
        quantizer.amax.copy_(torch.maximum(quantizer.amax, values.abs().max()))
    data = (values * quantizer.scale).clamp(-limit, limit).to(fp8).view(torch.uint8)
    if out is None:
        return quantizer.create_tensor_from_data(data, x.dtype, internal=quantizer.internal)
    out._data = data
    out._scale_inv = 1 / quantizer.scale
    out._transpose_invalid = True
    return out


def create_empty_quantized_tensor(quantizer, shape, dtype, device, pin_memory):
    data = torch.empty(shape, dtype=torch.uint8)
    return quantizer.create_tensor_from_data(data, dtype, internal=quantizer.internal)


def split_quantize(x, sizes, quantizers, *_, **__):
    parts = x.split(list(sizes))
    return [quantize(part, quantizer) for part, quantizer in zip(parts, quantizers, strict=True)]


def bgrad_quantize(gradient, quantizer):
    return gradient.flatten(0, -2).sum(0), quantize(gradient, quantizer)


def rmsnorm_fwd(x, weight, eps, out, quantizer, dtype, *_):
    inverse_rms = (x.float().square().mean(-1) + eps).rsqrt()
    normed = x.float() * inverse_rms[..., None] * weight.float()
    return quantize(normed.to(TORCH_DTYPES[int(dtype)]), quantizer), None, inverse_rms


def rmsnorm_bwd(gradient, x, inverse_rms, weight, *_):
    gradient = gradient.reshape(x.shape).float()
    unit = x.float() * inverse_rms[..., None]
    weighted = gradient * weight.float()
    along_unit = unit * (weighted * unit).mean(-1, keepdim=True)
    x_gradient = (weighted - along_unit) * inverse_rms[..., None]
    weight_gradient = (gradient * unit).flatten(0, -2).sum(0)
    return x_gradient.to(x.dtype), weight_gradient.to(weight.dtype)


def _product(a, transpose_a, b, transpose_b):
    """cuBLAS counts by columns, so in torch's terms `b` is the left operand."""
    a = _floats(a).flatten(0, -2)
    b = _floats(b)
    left = b.flatten(0, -2).T if transpose_b else b
    return left @ (a.T if transpose_a else a)


def generic_gemm(a, transpose_a, b, transpose_b, out, quantizer, dtype, bias, *options, **_):
    _, _, _, backward, _, _, accumulate, _ = options
    result = _product(a, transpose_a, b, transpose_b)
    bias_gradient = None
    if bias is not None and backward:
        bias_gradient = _floats(b).flatten(0, -2).sum(0).to(bias.dtype)
    elif bias is not None:
        result += bias
    if out is None:
        out = quantize(result.to(TORCH_DTYPES[int(dtype)]), quantizer)
    else:
        out.copy_(out + result if accumulate else result)
    return out, bias_gradient, None, None


def te_general_grouped_gemm(a, transpose_a, b, transpose_b, outs, dtype, sizes, bias, *options):
    _, single_output, _, _, _, _, accumulate, _, _ = options
    if single_output:
        outs = outs[0].split(list(sizes))
    for one_a, one_b, out in zip(a, b, outs, strict=True):
        result = _product(one_a, transpose_a, one_b, transpose_b)
        out.copy_(out + result if accumulate else result)
    return bias


def get_fused_attn_backend(parameters):
    """With no fused kernel, attention is Transformer Engine's own in plain torch."""
    return NVTE_Fused_Attn_Backend.NVTE_No_Backend, "there is no cuDNN"


def _filled(cu_seqlens, longest):
    return torch.arange(longest) < cu_seqlens.diff()[:, None]


def convert_thd_to_bshd(x, cu_seqlens, count, longest):
    padded = x.new_zeros(count, longest, *x.shape[1:])
    padded[_filled(cu_seqlens, longest)] = x
    return padded


def convert_bshd_to_thd(x, cu_seqlens, total):
    return x[_filled(cu_seqlens, x.shape[1])]


def fused_multi_row_padding(x, out, sizes, padded_sizes):
    out.zero_()
    for part, padded in zip(x.split(sizes), out.split(padded_sizes), strict=True):
        padded[: len(part)] = part


def fused_multi_row_unpadding(x, out, padded_sizes, sizes):
    for padded, part in zip(x.split(padded_sizes), out.split(sizes), strict=True):
        part.copy_(padded[: len(part)])


def multi_tensor_l2norm(chunk_size, skip, lists, per_tensor):
    (tensors,) = lists
    squares = sum(x.float().square().sum() for x in tensors)
    return squares.sqrt().reshape(1), None


def multi_tensor_scale(chunk_size, skip, lists, factor):
    for source, target in zip(*lists, strict=True):
        target.copy_(source * factor)


def multi_tensor_adam(
    chunk_size, skip, lists, lr, beta1, beta2, eps, step, decoupled, correct_bias, weight_decay
):
    assert decoupled and correct_bias
    for gradient, weight, mean, square in zip(*lists, strict=True):
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        spread = (square / (1 - beta2**step)).sqrt() + eps
        direction = mean / (1 - beta1**step) / spread
        weight.sub_(lr * (direction + weight_decay * weight))
