import math

import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import quantize as their_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from rlpack.errors import InputError
from rlpack.quant import FORMATS, expand_scales, quantize, skeleton
from tests.reference import relative

ERRORS = {"fp8_block": 0.03, "mxfp8": 0.03, "mxfp4": 0.13, "nvfp4": 0.11}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_same_bytes(actual, expected):
    for x, y in zip(actual, expected, strict=True):
        assert torch.equal(x.view(torch.uint8), y.view(torch.uint8))


def compressed_tensors(weight, format):
    """Data and scales, by that library alone."""
    layout = FORMATS[format]
    args = preset_name_to_scheme(layout.preset, ["Linear"]).weights
    weight = weight.float()
    top = torch.nn.functional.max_pool2d(weight.abs()[None], layout.block, ceil_mode=True)[0]
    overall = generate_gparam(weight.min(), weight.max()) if format == "nvfp4" else None
    scale, _ = calculate_qparams(-top, top, args, overall)
    if layout.bits == 4:
        data = pack_fp4_to_uint8(their_quantize(weight, scale, None, args, global_scale=overall))
    else:
        data = their_quantize(weight, scale, None, args, torch.float8_e4m3fn).contiguous()

    if format == "nvfp4":
        return [data, scale.to(torch.float8_e4m3fn), overall]
    if format == "fp8_block":
        return [data, scale]
    return [data, (scale.log2() + 127).to(torch.uint8)]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("shape", "dtype"), [((200, 352), torch.float32), ((1100, 576), torch.bfloat16)]
)
def test_bytes_equal_compressed_tensors(format, shape, dtype):
    weight = (torch.randn(shape) * torch.randn(shape[0], 1).exp()).to(dtype)
    q = quantize(weight, format)
    assert_same_bytes(q.tensors, compressed_tensors(weight, format))
    assert relative(q.dequantize(), weight.float()) < ERRORS[format]


def test_e2m1_rounds_ties_to_even():
    values = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.5, -1.5, -3, 5.01]
    rounded = [6, 0, 1, 1, 2, 2, 4, 4, -0.5, -1.5, -3, 6]
    rest_of_block = [0] * 20
    q = quantize(torch.tensor([values + rest_of_block]), "mxfp4")
    assert q.scale.tolist() == [[127]]
    assert q.dequantize().tolist() == [rounded + rest_of_block]


@pytest.mark.parametrize("format", FORMATS)
def test_a_strided_view_gives_the_bytes_of_its_copy(format):
    big = torch.randn(1024, 2048)
    for view in big[:16, 512:1536], big.T[:160], big[:64, ::2], big[:1].expand(4, -1):
        q = quantize(view, format)
        assert_same_bytes(q.tensors, quantize(view.contiguous(), format).tensors)
        assert all(x.is_contiguous() for x in q.tensors)


@pytest.mark.parametrize("format", FORMATS)
def test_stacked_experts_are_quantised_one_by_one(format):
    experts = torch.randn(2, 256, 256) * torch.tensor([1.0, 100.0])[:, None, None]
    q = quantize(experts, format)
    assert torch.equal(
        q.dequantize(), torch.stack([quantize(e, format).dequantize() for e in experts])
    )
    assert format != "fp8_block" or q.scale.shape == (2, 2, 2)


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_stay_zeros_under_a_positive_scale(format):
    weight = torch.cat([torch.zeros(128, 128), torch.ones(128, 128)])
    for q in quantize(weight, format), quantize(weight[:128], format):
        assert not q.dequantize()[:128].any()
        assert not q.data[:128].view(torch.uint8).any()
        assert q.scale.dtype == torch.uint8 or (q.scale.float() > 0).all()


def test_a_fresh_skeleton_is_valid():
    fresh = skeleton((4, 8, 64), "mxfp4")
    assert (fresh.scale == 127).all()
    assert not fresh.data.any()
    assert all(torch.equal(skeleton((8, 64), f).dequantize(), torch.zeros(8, 64)) for f in FORMATS)


def test_per_tensor_scales_expand_per_channel_and_expert():
    assert expand_scales(torch.tensor([2.0, 3.0]), (2, 3, 8)).tolist() == [[2, 2, 2], [3, 3, 3]]
    halves = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    assert expand_scales(halves, (2, 4, 8)).tolist() == [[1, 1, 2, 2], [3, 3, 4, 4]]
    assert expand_scales(torch.tensor(5.0), (3, 1, 1)).tolist() == [[5], [5], [5]]
    with pytest.raises(InputError, match="do not fit w2"):
        expand_scales(torch.ones(3), (2, 4, 8), "w2")


@pytest.mark.parametrize(
    ("weight", "format", "message"),
    [
        (torch.tensor([[1, math.nan]]), "fp8_block", "w is not finite"),
        (torch.full((2, 1, 32), -math.inf), "mxfp4", "w is not finite"),
        (torch.ones(2, 40), "mxfp8", "multiple of 32"),
        (torch.ones(32), "nvfp4", r"shape \(32,\)"),
        (torch.ones(2, 32), "int3", "unknown format 'int3'"),
    ],
)
def test_bad_weights_are_refused_by_name(weight, format, message):
    with pytest.raises(InputError, match=message):
        quantize(weight, format, name="w")
