"""`make test-gpu`. It needs no Ray, and runs Transformer Engine's tests where that is installed."""

import dataclasses
import importlib.util

import numpy as np
import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import rlpack
from rlpack import Actor, Critic, Optimizer, Parallel
from rlpack.actor.parallel import join
from rlpack.integrations.transformers import backward
from rlpack.ops import recurrence
from rlpack.ops.head import Head
from rlpack.packing.cost import ALWAYS_SHARE
from rlpack.packing.recipes import FP8_RECIPES, RECIPES
from rlpack.rollout.engine import EngineSpec, Job, Sampling
from rlpack.rollout.transformers import TransformersEngine
from tests import reference as ref
from tests.actor import test_checkpoint, test_fp8, test_pieces
from tests.integrations import test_transformers_backward
from tests.ops import test_attention, test_head, test_recurrence, test_triton

pytestmark = pytest.mark.gpu
BATCH = ref.batch(ref.random_tree(1, step=60))
ARGUMENTS = *BATCH, ref.token_loss, {"advantage": ref.advantages(BATCH[0])}
needs_te = pytest.mark.skipif(
    not importlib.util.find_spec("transformer_engine"), reason="needs Transformer Engine"
)


def test_triton_kernels():
    test_triton.compare("cuda")


def test_fp8_linear():
    test_fp8.check_linear("cuda", torch.bfloat16, 1e-2)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float32, 1e-5)])
@pytest.mark.parametrize("layer", test_attention.LAYERS.values(), ids=test_attention.LAYERS)
def test_attention_over_runs(layer, dtype, tolerance):
    for seed in 0, 1, 3, 4, 6:
        test_attention.check(seed, layer, "cuda", dtype, tolerance, step=150)


@pytest.mark.parametrize("width", [128, 256, 512])
def test_attention_with_wide_heads(width):
    layer = test_attention.Layer(width=width, value_width=width)
    test_attention.check(0, layer, "cuda", torch.bfloat16, 2e-2, step=150)


@pytest.mark.parametrize("kind", ["gated_delta", "state_space"])
def test_recurrence_in_plain_torch(kind):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for budget in 160, 8192:
            test_recurrence.check(kind, 2, budget, "cuda", tolerance=1e-4)


@pytest.mark.skipif(not recurrence.HAS_FLA, reason="needs flash-linear-attention")
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("kind", ["gated_delta", "state_space"])
def test_recurrence_by_flash_linear_attention(kind, backward):
    from fla.utils import IS_NVIDIA_HOPPER, TRITON_ABOVE_3_7_1

    if backward and IS_NVIDIA_HOPPER and not TRITON_ABOVE_3_7_1:
        pytest.skip("on Hopper its backward pass needs Triton 3.7.1")
    for budget in 160, 8192:
        test_recurrence.check(kind, 2, budget, "cuda", torch.bfloat16, 3e-2, backward)


def test_log_prob_head():
    hidden, weight, labels, temperature, upstream = problem = test_head.problem(0)
    out = torch.stack(rlpack.token_log_probs(*(x.cuda() for x in problem[:4]), 53)).cpu()
    actual = out, *torch.autograd.grad((out * upstream).sum(), [hidden, weight])
    assert (
        max(
            map(
                ref.relative,
                actual,
                test_head.full_logits(hidden, weight, labels, temperature, upstream),
            )
        )
        < 1e-5
    )


def test_a_chunk_of_more_than_two_billion_logits():
    hidden, weight = (
        torch.randn(rows, 64, device="cuda", dtype=torch.bfloat16) for rows in (16384, 151936)
    )
    labels = torch.randint(151936, (16384,), device="cuda")
    whole = Head(chunks=rlpack.ChunkTable([1], [16384])).log_probs(hidden, weight, labels, 1.0)
    torch.testing.assert_close(
        whole, Head().log_probs(hidden, weight, labels, 1.0), atol=0.3, rtol=0
    )


def error(folder, share=True, **options):
    actor = Actor.from_pretrained(folder, share_prefix=share, **options)
    actor.packing = dataclasses.replace(actor.packing, cost=ALWAYS_SHARE)
    optimizer = Optimizer(actor, lr=1e-4)
    actor.backward(*ARGUMENTS)
    gradients = test_fp8.flat(optimizer.gradients())
    assert optimizer.step() == pytest.approx(float(gradients.double().norm()), rel=1e-3)
    return ref.relative(gradients, test_fp8.flat(ref.update(folder, *BATCH)[2]))


@pytest.mark.parametrize(
    ("family", "options", "tolerance"),
    [
        ("qwen3", dict(dtype=torch.float32), 1e-4),
        ("qwen2", dict(recompute=True), 0.03),
        ("qwen3", dict(layout="bshd"), 0.03),
        ("qwen3_moe", dict(share=False), 0.1),
        ("qwen3", dict(fp8="blockwise"), 0.2),
        ("qwen3_5_text", dict(dtype=torch.float32, max_tokens=64), 2e-3),
        ("deepseek_v3", dict(dtype=torch.float32, max_tokens=64), 1e-4),
        ("qwen3", dict(fp8="blockwise", layout="bshd"), 0.2),
    ],
)
def test_the_torch_back_end(folders, family, options, tolerance):
    assert (
        error(
            folders(family, **test_fp8.WIDE),
            **dict(backend="torch", dtype=torch.bfloat16) | options,
        )
        < tolerance
    )


@needs_te
@pytest.mark.parametrize("recipe", [None, *FP8_RECIPES])
@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen2", {}), ("qwen3_moe", dict(share=False)), ("qwen3", dict(layout="bshd"))],
)
def test_transformer_engine(folders, family, options, recipe):
    if torch.cuda.get_device_capability() < RECIPES[recipe or "none"].capability:
        pytest.skip(f"this GPU lacks {recipe}")
    folder = folders(
        family, **test_fp8.WIDE | (dict(moe_intermediate_size=128) if "moe" in family else {})
    )
    assert error(folder, backend="te", fp8=recipe, dtype=torch.bfloat16, **options) < (
        0.6 if recipe else 0.1
    )


@pytest.mark.parametrize("budget", [32, 64, 8192])
def test_pieces_in_bf16(folders, budget):
    options = dict(backend="torch", dtype=torch.bfloat16, recipe="none", max_tokens=budget)
    actor = Actor.from_pretrained(folders(), **options)
    batch = test_pieces.forest(1)
    actor.backward(*test_pieces.arguments(batch))
    ref.assert_same_gradients(actor.gradients(), ref.update(folders(), *batch)[2], tolerance=0.1)


def test_no_micro_batch_waits_for_the_device(folders):
    def waits(budget):
        options = dict(backend="torch", dtype=torch.bfloat16, recipe="none", max_tokens=budget)
        actor = Actor.from_pretrained(folders(**test_fp8.WIDE), **options)
        actor.backward(*ARGUMENTS)  # compiles
        with torch.profiler.profile() as profile:
            actor.backward(*ARGUMENTS)
        return sum(event.name == "cudaStreamSynchronize" for event in profile.events())

    # What is left is once a call: checking the loss, and copying the results to the host.
    assert waits(32) == waits(8192)


@pytest.mark.parametrize("budget", [32, 8192])
@pytest.mark.parametrize(
    ("family", "settings", "dtype", "tolerance"),
    [
        ("qwen3", {}, torch.float32, 1e-4),
        ("qwen3", {}, torch.bfloat16, 0.1),
        ("mistral", {"sliding_window": 20}, torch.bfloat16, 0.1),
        ("qwen3_5_text", {}, torch.float32, 2e-3),
        ("gemma2", {"attn_logit_softcapping": None, "sliding_window": 20}, torch.float32, 1e-4),
    ],
)
def test_a_transformers_model(folders, family, settings, dtype, tolerance, budget):
    folder = folders(family, **settings)
    model = test_transformers_backward.load(folder, "checkpointed").to("cuda", dtype)
    batch = test_pieces.forest(1)
    advantage = ref.advantages(batch[0]).cuda()
    on_device = [tensor.cuda() for tensor in batch]
    backward(model, *on_device, ref.token_loss, {"advantage": advantage}, max_tokens=budget)
    ref.assert_same_gradients(ref.gradients(model), ref.update(folder, *batch)[2], tolerance)


def test_a_transformers_model_under_fsdp(folders):
    join(Parallel())
    model = test_transformers_backward.load(folders(), "checkpointed").cuda()
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for unit in *model.model.layers, model:
        fully_shard(unit, mp_policy=policy)
    batch = test_pieces.forest(1)
    on_device = [tensor.cuda() for tensor in batch]
    fields = {"advantage": ref.advantages(batch[0]).cuda()}
    backward(model, *on_device, ref.token_loss, fields, max_tokens=64)
    gradients = {name: shard.full_tensor() for name, shard in ref.gradients(model).items()}
    ref.assert_same_gradients(gradients, ref.update(folders(), *batch)[2], tolerance=0.1)


@pytest.mark.parametrize("kind", [Actor, Critic])
def test_training_goes_on_from_a_checkpoint(folders, tmp_path, kind):
    arguments = kind, folders(), {"dtype": torch.bfloat16}, tmp_path
    unbroken = test_checkpoint.norms_after_checkpoint(*arguments, False)
    resumed = test_checkpoint.norms_after_checkpoint(*arguments, True)
    assert resumed == pytest.approx(unbroken, rel=2e-2)


@pytest.mark.parametrize(
    ("family", "format", "tolerance"),
    [("llama", None, 1e-4), ("llama", "fp8_block", 0.5), ("deepseek_v3", None, 1e-3)],
)
def test_the_rollout_agrees_with_the_actor(folders, family, format, tolerance):
    actor = Actor.from_pretrained(folders(family, **test_fp8.WIDE))
    engine = TransformersEngine(EngineSpec(config=actor.config, dtype=torch.float32, batch_size=64))
    engine.load(actor.export(format))
    prompt = np.arange(3, 12)
    sampling = Sampling(max_new_tokens=12, stop=(0,), temperature=1.0)
    for sample in engine.generate([Job(prompt, (seed,)) for seed in range(3)], sampling):
        ids = torch.tensor([[*prompt, *sample.tokens]])
        with torch.no_grad():
            expected = actor.log_probs(ids).log_probs[0, len(prompt) :]
        assert sample.log_probs == pytest.approx(expected.tolist(), abs=tolerance)
