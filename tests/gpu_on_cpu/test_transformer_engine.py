"""The actor on Megatron's Transformer Engine layers, with CPU twins in place of their kernels.

Each test hands a function to ranks in other processes, where Transformer Engine is loaded.
"""

import pytest
import torch
from safetensors.torch import load_file

import rlpack
from rlpack import Parallel, quant
from tests import reference as ref
from tests.gpu_on_cpu import transformer_engine
from tests.gpu_on_cpu.process import linux_only

pytestmark = linux_only

BATCH = ref.batch(ref.random_tree(1))
ADVANTAGES = {"advantage": ref.advantages(BATCH[0])}
RECIPES = {
    "delayed": ("TEDelayedScaling", "HYBRID"),
    "tensorwise": ("Float8CurrentScaling", "HYBRID"),
    "blockwise": ("Float8BlockScaling", "E4M3"),
    "mxfp8": ("MXFP8BlockScaling", "E4M3"),
    "nvfp4": ("NVFP4BlockScaling", "E2M1"),
}
BF16_ERROR = 0.05
FP8_ERROR = 0.3


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    with transformer_engine.ranks(1, tmp_path_factory.mktemp("ranks")) as call:
        yield lambda *args, **kwargs: call(*args, **kwargs)[0]


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    with transformer_engine.ranks(2, tmp_path_factory.mktemp("ranks")) as call:
        yield call


@pytest.fixture
def model(folders):
    return lambda family, **changes: folders(family, num_hidden_layers=2, **changes)


def actor_on_te(folder, **options):
    return rlpack.Actor.from_pretrained(folder, backend="te", dtype=torch.bfloat16, **options)


def exported(actor, format=None):
    return {name: weight for bucket in actor.export(format) for name, weight in bucket.items()}


def flat(tensors):
    return torch.cat([tensors[name].flatten().float() for name in sorted(tensors)])


def train(actor, optimizer, steps):
    for _ in range(steps):
        actor.backward(*BATCH, ref.token_loss, ADVANTAGES)
        optimizer.step()


def layer_types_and_weights(folder, fp8):
    actor = actor_on_te(folder, fp8=fp8)
    return {type(module).__name__ for module in actor.modules()}, exported(actor)


@pytest.mark.parametrize("fp8", [None, *RECIPES])
@pytest.mark.parametrize(
    ("family", "layer"),
    [("qwen2", "TERowParallelLinear"), ("qwen3_moe", "TERowParallelGroupedLinear")],
)
def test_weights_pass_through_its_layers_by_name(one_rank, model, family, layer, fp8):
    folder = model(family)
    layer_types, weights = one_rank(layer_types_and_weights, folder, fp8)

    assert {layer, "TELayerNormColumnParallelLinear", "TEDotProductAttention"} <= layer_types
    stored = load_file(folder / "model.safetensors")
    expected = {name: weight.bfloat16() for name, weight in stored.items()}
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def recipe_at_the_first_product(folder, fp8):
    """The pass ends there, since only `delayed` has twins of its kernels."""
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    class ReachedError(Exception):
        pass

    def report(module, inputs):
        assert FP8GlobalStateManager.is_fp8_enabled()
        recipe = FP8GlobalStateManager.get_fp8_recipe()
        elements = recipe.fp4_format if recipe.nvfp4() else recipe.fp8_format
        raise ReachedError(type(recipe).__name__, elements.name)

    actor = actor_on_te(folder, fp8=fp8)
    for name, module in actor.named_modules():
        if name.endswith("linear_qkv"):
            module.register_forward_pre_hook(report)
    with pytest.raises(ReachedError) as reached:
        actor.log_probs(*BATCH)
    return reached.value.args


@pytest.mark.parametrize("fp8", RECIPES)
def test_each_recipe_reaches_the_layers(one_rank, model, fp8):
    assert one_rank(recipe_at_the_first_product, model("qwen2"), fp8) == RECIPES[fp8]


def gradients_and_norm(folder, **options):
    actor = actor_on_te(folder, **options)
    optimizer = rlpack.Optimizer(actor, lr=1e-3)
    actor.backward(*BATCH, ref.token_loss, ADVANTAGES)
    gradients = flat(optimizer.gradients())
    return gradients, optimizer.step()


def assert_near_transformers(result, folder, tolerance):
    gradients, norm = result
    assert ref.relative(gradients, flat(ref.update(folder, *BATCH)[2])) < tolerance
    assert norm == pytest.approx(float(gradients.double().norm()), rel=1e-3)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"share_prefix": False},
        {"layout": "bshd", "recompute": True},
        {"fp8": "delayed"},
        {"fp8": "delayed", "layout": "bshd", "recompute": True},
    ],
    ids=str,
)
def test_gradients_are_those_of_transformers(one_rank, model, family, options):
    folder = model(family)
    result = one_rank(gradients_and_norm, folder, **options)
    assert_near_transformers(result, folder, FP8_ERROR if "fp8" in options else BF16_ERROR)


LAYOUTS = [
    ("qwen2", {}),
    ("qwen2", {"tp": 2}),
    ("qwen2", {"tp": 2, "sequence_parallel": False}),
    ("qwen2", {"pp": 2}),
    ("qwen2", {"cp": 2}),
    ("qwen3_moe", {"ep": 2}),
    ("qwen3_moe", {"tp": 2}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "axes"), LAYOUTS, ids=str)
def test_gradients_are_those_of_transformers_on_two_ranks(two_ranks, model, family, axes):
    folder = model(family)
    for result in two_ranks(gradients_and_norm, folder, parallel=Parallel(**axes)):
        assert_near_transformers(result, folder, BF16_ERROR)


def straight_and_resumed(folder, checkpoint_folder, **options):
    """The weights after four steps, and after two more from the checkpoint of the second."""
    from rlpack.actor.checkpoint import loading, saving

    actor = actor_on_te(folder, **options)
    optimizer = rlpack.Optimizer(actor, lr=1e-2)
    train(actor, optimizer, 2)
    saving.save(checkpoint_folder, actor, optimizer)
    train(actor, optimizer, 2)
    straight = exported(actor)

    transformer_engine.forget_layers()
    actor = actor_on_te(folder, **options)
    optimizer = rlpack.Optimizer(actor, lr=1e-2)
    loading.load(checkpoint_folder, actor, optimizer)
    train(actor, optimizer, 2)
    return straight, exported(actor)


@pytest.mark.parametrize("fp8", [None, "delayed"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_training_resumes_exactly(one_rank, model, tmp_path, family, fp8):
    straight, resumed = one_rank(straight_and_resumed, model(family), tmp_path, fp8=fp8)
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "axes"), LAYOUTS, ids=str)
def test_delayed_fp8_resumes_exactly_on_two_ranks(two_ranks, model, tmp_path, family, axes):
    options = {"fp8": "delayed", "parallel": Parallel(**axes)}
    for straight, resumed in two_ranks(straight_and_resumed, model(family), tmp_path, **options):
        torch.testing.assert_close(resumed, straight, rtol=0, atol=0)


def saved_and_loaded_on_the_torch_back_end(folder, checkpoint_folder):
    from rlpack.actor.checkpoint import loading, saving

    actor = actor_on_te(folder, fp8="delayed")
    optimizer = rlpack.Optimizer(actor, lr=1e-2)
    train(actor, optimizer, 1)
    saving.save(checkpoint_folder, actor, optimizer)

    plain = rlpack.Actor.from_pretrained(folder, backend="torch", dtype=torch.bfloat16)
    loading.load(checkpoint_folder, plain)
    return exported(actor), exported(plain)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_its_checkpoint_loads_without_it(one_rank, model, tmp_path, family):
    saved, loaded = one_rank(saved_and_loaded_on_the_torch_back_end, model(family), tmp_path)
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


def amax_buffer_lengths(folder, shared):
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    ids = torch.randint(1, ref.VOCAB, (4, 128), generator=torch.Generator().manual_seed(0))
    if shared:
        ids[:, :120] = ids[0, :120]
    mask = torch.ones_like(ids)
    actor = actor_on_te(folder, fp8="delayed")
    actor.backward(ids, mask, mask * (mask.cumsum(1) > 1), lambda log_probs, entropy: log_probs)
    buffers = FP8GlobalStateManager.quantization_state.global_amax_buffer
    return [[len(amax) for amax in buffer] for buffer in buffers.values()]


def test_ranks_reduce_the_same_amaxes_whether_or_not_their_batch_shares(one_rank, model):
    """Each buffer is reduced over the ranks as one tensor, so its layout must be everyone's."""
    folder = model("qwen2")
    with_sharing = one_rank(amax_buffer_lengths, folder, shared=True)
    assert with_sharing
    assert one_rank(amax_buffer_lengths, folder, shared=False) == with_sharing


def modes_of_the_decoder(folder):
    """Whether it was training, in a pass without gradient and then in one with."""
    actor = actor_on_te(folder, fp8="delayed", recompute=True)
    modes = []
    for name, module in actor.named_modules():
        if name.endswith("decoder"):
            module.register_forward_pre_hook(lambda decoder, _: modes.append(decoder.training))
    with torch.no_grad():
        actor.log_probs(*BATCH)
    actor.backward(*BATCH, ref.token_loss, ADVANTAGES)
    return modes


def test_a_pass_without_gradient_runs_in_eval_mode(one_rank, model):
    """In training mode, older releases would queue scales for a recomputation that never comes."""
    assert one_rank(modes_of_the_decoder, model("qwen2")) == [False, True]


def scales_left_queued(folder, grad_enabled):
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    actor = actor_on_te(folder, fp8="delayed", recompute=True)
    with torch.set_grad_enabled(grad_enabled):
        actor.log_probs(*BATCH)
    actor.backward(*BATCH, ref.token_loss, ADVANTAGES)
    queues = FP8GlobalStateManager.quantization_state.fp8_tensors_recompute_buffer
    return [len(queue) for queue in queues]


@pytest.mark.parametrize("grad_enabled", [False, True])
def test_log_probs_queue_no_scales_for_recomputation(one_rank, model, grad_enabled):
    """Every later backward pass would recompute its layers with the scales of the pass before."""
    assert set(one_rank(scales_left_queued, model("qwen2"), grad_enabled)) == {0}


def export_of_a_blockwise_parameter(folder, data, scale):
    """Put these bytes and scales in the last down projection, as `fp8_model_init` would hold it."""
    from transformer_engine.pytorch import DType
    from transformer_engine.pytorch.tensor.float8_blockwise_tensor import (
        Float8BlockQuantizer,
        Float8BlockwiseQTensor,
    )

    quantizer = Float8BlockQuantizer(DType.kFloat8E4M3, rowwise=True, columnwise=False)
    padded_scale = torch.full(quantizer.get_scale_shape(data.shape, columnwise=False), torch.nan)
    assert padded_scale.shape != scale.shape
    padded_scale[: scale.shape[0], : scale.shape[1]] = scale
    held = Float8BlockwiseQTensor(
        shape=data.shape,
        dtype=torch.bfloat16,
        device=data.device,
        fp8_dtype=quantizer.dtype,
        rowwise_data=data,
        rowwise_scale_inv=padded_scale,
        columnwise_data=None,
        columnwise_scale_inv=None,
        quantizer=quantizer,
        is_2D_scaled=True,
    )

    actor = actor_on_te(folder, fp8="blockwise")
    layers = [module for name, module in actor.named_modules() if name.endswith("linear_fc2")]
    layers[-1].weight = torch.nn.Parameter(held)
    name = "model.layers.1.mlp.down_proj.weight"
    quantized = exported(actor, "fp8_block")[name]
    return quantized.data.view(torch.uint8), quantized.scale, exported(actor)[name]


def test_a_parameter_held_in_fp8_is_exported_as_it_is(one_rank, model):
    torch.manual_seed(0)
    made = quant.quantize(torch.randn(64, 384), "fp8_block")
    # Half the range is used, so that quantising it again would give other bytes.
    halved = (made.data.float() / 2).to(made.data.dtype)
    held = quant.Quantized("fp8_block", halved, made.scale)
    held_bytes = held.data.view(torch.uint8)

    folder = model("qwen2", intermediate_size=384)
    data, scale, plain = one_rank(export_of_a_blockwise_parameter, folder, held_bytes, held.scale)

    assert torch.equal(data, held_bytes)
    assert torch.equal(scale, held.scale)
    assert torch.equal(plain, held.dequantize(torch.bfloat16))
