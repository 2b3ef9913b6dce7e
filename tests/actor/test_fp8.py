"""The torch back end's FP8, chunked experts, and what is asked of Transformer Engine."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig

from benchmarks.measure import peak_bytes
from rlpack import Actor, ChunkTable, Optimizer, Parallel
from rlpack.actor import model, options
from rlpack.ops.fp8_blocks import quantize_blocks
from rlpack.ops.fp8_linear import fp8_linear, scaled_mm_arguments
from rlpack.packing.recipes import FP8_RECIPES
from tests import ranks
from tests import reference as ref

BATCH = ref.batch(ref.random_tree(1))
ARGUMENTS = *BATCH, ref.token_loss, {"advantage": ref.advantages(BATCH[0])}
WIDE = dict(
    hidden_size=256,
    intermediate_size=256,
    head_dim=64,
    num_key_value_heads=4,
    initializer_range=0.02,
)


def flat(gradients):
    return torch.cat([gradients[name].flatten().float().cpu() for name in sorted(gradients)])


def rounded(x, rows):
    """Blockwise FP8, a block at a time."""
    out = x.detach().clone()
    for block in (block for band in out.split(rows) for block in band.split(128, 1)):
        scale = block.abs().max() / 448
        block.copy_((block / scale).to(torch.float8_e4m3fn).float() * scale)
    return out


def check_linear(device, dtype, tolerance):
    torch.manual_seed(0)
    x, weight, upstream = (
        torch.randn(shape).to(dtype).float() for shape in ((256, 320), (144, 320), (256, 144))
    )
    inputs = [t.to(device, dtype).requires_grad_() for t in (x, weight)]
    out = fp8_linear(*inputs)
    actual = out, *torch.autograd.grad(out, inputs, upstream.to(out))
    w = rounded(weight, 128)
    expected = (
        rounded(x, 1) @ w.T,
        rounded(upstream, 1) @ w,
        rounded(upstream.T, 1) @ rounded(x.T, 1).T,
    )
    assert max(map(ref.relative, actual, expected)) < tolerance


def test_all_three_products_are_quantised():
    check_linear("cpu", torch.float32, 1e-5)


def test_operands_have_the_layouts_that_cublas_wants():
    a = quantize_blocks(torch.randn(256, 640), 1)
    for rows, shape, recipe in (128, (8, 3), "BlockWise128x128"), (1, (384, 5), "BlockWise1x128"):
        x, y, x_scale, _, y_scale, y_recipe = scaled_mm_arguments(
            a, quantize_blocks(torch.randn(384, 640), rows)
        )
        assert (x.stride(), y.stride(), x_scale.shape, x_scale.stride()) == (
            (640, 1),
            (1, 640),
            (256, 5),
            (1, 256),
        )
        assert (y_scale.shape, y_scale.stride(), y_recipe) == (
            shape,
            (1, shape[0]),
            getattr(F.ScalingType, recipe),
        )


@pytest.mark.parametrize("layout", ["thd", "bshd"])
def test_a_batch_that_is_not_aligned_is_refused(folders, layout):
    with pytest.raises(ValueError, match="multiple of 128 tokens"):
        Actor.from_pretrained(folders(), fp8="blockwise", recipe="none", layout=layout).log_probs(
            *BATCH
        )


def test_padding_changes_no_gradient_and_gets_none(folders):
    gradients, on_rows = [], []
    for rows in 1024, 2048:
        actor = Actor.from_pretrained(
            folders(**WIDE), fp8="blockwise", buckets=(rows,), share_prefix=False
        )
        actor.model.embedding.register_forward_hook(
            lambda _, __, out: out.register_hook(on_rows.append) and None
        )
        actor.backward(*ARGUMENTS)
        gradients.append(flat(actor.gradients()))
        assert (
            len(on_rows[-1]) == rows
            and on_rows[-1].any()
            and not on_rows[-1][BATCH[1].sum() :].any()
        )
    assert ref.relative(*gradients) < 1e-5


def fp8_gradient(folder, parallel, layout):
    actor = Actor.from_pretrained(folder, fp8="blockwise", parallel=parallel, layout=layout)
    optimizer = Optimizer(actor, lr=0.0)
    actor.backward(*ARGUMENTS)
    return flat(optimizer.gradients())


@pytest.mark.parametrize(
    ("family", "layout", "axes"),
    [
        ("qwen2", "thd", dict(tp=2)),
        ("llama", "bshd", dict(tp=2)),
        ("llama", "thd", dict(tp=2, sequence_parallel=False)),
        ("qwen3_moe", "thd", dict(ep=2)),
    ],
)
def test_fp8_gradients_are_near_fp32s(folders, family, layout, axes):
    folder = folders(family, **WIDE)
    error = ref.relative(
        ranks.run(2, fp8_gradient, folder, Parallel(**axes), layout)[0],
        flat(ref.update(folder, *BATCH)[2]),
    )
    assert 0.01 < error < 0.2


def test_chunks_change_the_peak_and_not_the_result(folders):
    folder, results = (
        folders("qwen3_moe", moe_intermediate_size=1024, vocab_size=20000, hidden_size=16),
        [],
    )
    small, large = ChunkTable([64, 4096], [32, 48]), ChunkTable([1], [4096])
    for head, experts in (large, large), (small, large), (small, small):
        actor = Actor.from_pretrained(folder, head_chunks=head, expert_chunks=experts)
        results.append(
            (peak_bytes(lambda actor=actor: actor.backward(*ARGUMENTS)), flat(actor.gradients()))
        )
    peaks, gradients = zip(*results, strict=True)
    assert peaks[0] > 1.1 * peaks[1] > 1.2 * peaks[2] and all(
        ref.relative(g, gradients[0]) < 1e-5 for g in gradients
    )


@pytest.mark.parametrize("recipe", FP8_RECIPES)
def test_megatron_accepts_the_settings_for_each_recipe(recipe):
    build, hf = (
        options.ModelOptions(backend="te", fp8=recipe, dtype=torch.bfloat16),
        AutoConfig.for_model("qwen3_moe"),
    )
    with mock.patch(
        "megatron.core.transformer.transformer_config.is_te_min_version", lambda *_: True
    ):
        config = model.transformer_config(hf, build)
    assert (
        (config.fp4_recipe if config.fp4 else config.fp8 and config.fp8_recipe)
        == build.packing(hf).spec.recipe
        == recipe
    )


def test_a_recipe_that_the_device_lacks_is_refused_by_name():
    hf = AutoConfig.for_model("llama")
    with pytest.raises(ValueError, match="fp8='mxfp8' needs a GPU and Transformer Engine"):
        options.ModelOptions(fp8="mxfp8", backend="torch").check(hf)
    with (
        mock.patch.multiple(
            torch.cuda, is_available=lambda: True, get_device_capability=lambda: (9, 0)
        ),
        mock.patch.object(options, "_te_can_run", lambda: True),
    ):
        with mock.patch.object(torch.version, "cuda", "12.10"):
            options.ModelOptions(fp8="blockwise").check(hf)
        with (
            mock.patch.object(torch.version, "cuda", "12.8"),
            pytest.raises(ValueError, match=r"needs CUDA 12\.9"),
        ):
            options.ModelOptions(fp8="blockwise").check(hf)
        with pytest.raises(
            ValueError, match=r"fp8='nvfp4' needs compute capability 10.0 or more; this GPU has 9.0"
        ):
            options.ModelOptions(fp8="nvfp4").check(hf)
