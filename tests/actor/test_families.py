"""Qwen3.5 and DeepSeek-V3 on Megatron: transformers' gradients, and all their weights back."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rlpack import Actor, Critic, Optimizer, Parallel
from rlpack.actor.checkpoint.loading import load
from rlpack.actor.checkpoint.saving import save
from tests import ranks
from tests import reference as ref
from tests.actor.test_parallel import trainable
from tests.actor.test_pieces import arguments, forest

YARN = dict(
    rope_type="yarn",
    rope_theta=1e4,
    factor=8.0,
    original_max_position_embeddings=32,
    mscale=1.0,
    mscale_all_dim=0.7,
)
MODELS = {
    "qwen3_5": ("qwen3_5_text", dict(linear_num_key_heads=4)),
    "qwen3_5, recurrent last": ("qwen3_5_text", dict(num_hidden_layers=3)),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}),
    "deepseek_v3": ("deepseek_v3", dict(rope_parameters=YARN)),
    "moonlight": ("deepseek_v3", dict(q_lora_rank=None, n_group=1, topk_group=1)),
}
OPTIONS = [{}, dict(max_tokens=32, recompute=True), dict(layout="bshd")]
BATCH = forest(1)


def updates(folders_of_models, parallel):
    results = []
    for folder in folders_of_models:
        for options in OPTIONS:
            actor, optimizer = trainable(Actor, folder, parallel, **options)
            out = actor.backward(*arguments(BATCH))
            results.append((folder, out.log_probs, optimizer.gradients()))
    return results


def assert_are_the_updates(results):
    expected = {folder: ref.update(folder, *BATCH) for folder in {result[0] for result in results}}
    for folder, log_probs, gradients in results:
        _, scores, expected_gradients = expected[folder]
        assert ref.relative(log_probs, scores[0]) < 1e-5
        # A decay's gradient is a small sum of large terms, in transformers' own fp32 too.
        ref.assert_same_gradients(gradients, expected_gradients, tolerance=1e-4)
        flat = [
            torch.cat([found[name].flatten() for name in gradients])
            for found in (gradients, expected_gradients)
        ]
        assert ref.relative(*flat) < 1e-5


def saved(folders, name):
    family, settings = MODELS[name]
    return folders(family, **settings)


@pytest.mark.parametrize("name", MODELS)
def test_one_rank(folders, name):
    assert_are_the_updates(updates([saved(folders, name)], Parallel()))


@pytest.mark.parametrize(
    ("ranks_needed", "layout"),
    [
        (2, dict(tp=2)),
        (2, dict(tp=2, sequence_parallel=False)),
        (2, dict(pp=2)),
        (2, dict(cp=2)),
        (2, dict(ep=2)),
        pytest.param(4, dict(tp=2, cp=2), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_each_parallel_axis(folders, ranks_needed, layout):
    names = ["qwen3_5", "qwen3_5_moe", "deepseek_v3"]
    if "ep" in layout:
        names.remove("qwen3_5")
    if "sequence_parallel" in layout or ranks_needed == 4:
        names = ["qwen3_5"]
    models = [saved(folders, name) for name in names]
    assert_are_the_updates(ranks.run(ranks_needed, updates, models, Parallel(**layout))[0])


def stored_tensors(folder):
    files = folder.glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "deepseek_v3"])
def test_every_tensor_survives_a_checkpoint_and_an_export(folders, tmp_path, family):
    actor = Actor.from_pretrained(folders(family))
    save(tmp_path / "checkpoint", actor, Optimizer(actor, lr=0.0))
    restored = Actor(actor.config)
    load(tmp_path / "checkpoint", restored)
    restored.save_pretrained(tmp_path / "export")

    original = stored_tensors(folders(family))
    assert any("visual" in name or "correction_bias" in name for name in original)
    torch.testing.assert_close(stored_tensors(tmp_path / "export"), original, atol=0, rtol=0)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    expected = ref.log_probs(exported, *BATCH)[0].detach()
    assert ref.relative(restored.log_probs(*BATCH).log_probs, expected) < 1e-5


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3"])
def test_a_quantised_export_loads_in_transformers(folders, tmp_path, family):
    sizes = dict(v_head_dim=16, kv_lora_rank=32) if family == "deepseek_v3" else {}
    actor = Actor.from_pretrained(folders(family, **sizes))
    actor.save_pretrained(tmp_path, "fp8_block_ct")
    expected = Actor.from_pretrained(tmp_path).log_probs(*BATCH).log_probs.detach()
    assert ref.relative(actor.log_probs(*BATCH).log_probs, expected) < 0.1
    assert ref.relative(ref.log_probs(ref.load_quantized(tmp_path), *BATCH)[0], expected) < 0.03


def test_a_hybrid_critic_is_the_same_in_pieces(folders):
    def update(**options):
        critic, optimizer = trainable(Critic, folders("qwen3_5_text"), Parallel(), **options)
        critic.backward(*BATCH, lambda values: values.square())
        return optimizer.gradients()

    ref.assert_same_gradients(update(max_tokens=32), update(share_prefix=False), tolerance=1e-4)


def test_the_router_loss_passes_over_dense_layers(folders):
    def gradients(**options):
        actor, optimizer = trainable(Actor, folders("deepseek_v3"), Parallel(), **options)
        actor.backward(*BATCH, lambda log_probs, entropy: 0 * log_probs, router_loss=1.0)
        return optimizer.gradients()["model.layers.1.mlp.gate.weight"]

    assert gradients().norm() > 0
    assert ref.relative(gradients(max_tokens=32), gradients(share_prefix=False)) < 1e-5
