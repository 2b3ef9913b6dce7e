"""An actor does what a torch user expects under any order of calls, or refuses."""

import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from rlpack import Actor, Optimizer, Parallel
from rlpack.actor import compat
from rlpack.errors import CallOrderError, ModelFileError, VersionError
from rlpack.ops.patching import environment_with
from tests import ranks
from tests import reference as ref

BATCH = ref.batch(ref.random_tree(1))
FIELDS = {"advantage": ref.advantages(BATCH[0])}
BF16 = torch.bfloat16
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)


def backward(actor):
    return actor.backward(*BATCH, ref.token_loss, FIELDS)


def autograd_backward(actor):
    ref.token_loss(*actor.log_probs(*BATCH), **FIELDS).sum().backward()


def weights(actor):
    return {name: weight for bucket in actor.export() for name, weight in bucket.items()}


def trainable(folder, lr=0.01, **options):
    actor = Actor.from_pretrained(folder, **options)
    return actor, Optimizer(actor, lr=lr)


def after_one_step(folder, **options):
    actor, optimizer = trainable(folder, **options)
    backward(actor)
    return optimizer.step(), weights(actor)


def test_weight_decay_shrinks_only_matrices(folders):
    actor = Actor.from_pretrained(folders("qwen2"))
    optimizer = Optimizer(actor, lr=0.1, weight_decay=0.1)
    before = weights(actor)
    actor.backward(*BATCH, lambda log_probs, entropy: 0 * log_probs)
    optimizer.step()
    for name, weight in weights(actor).items():
        torch.testing.assert_close(weight, before[name] * (0.99 if weight.dim() == 2 else 1))


@both_dtypes
@pytest.mark.parametrize("way", ["load_weights", "load_state_dict", "in place"])
def test_weights_that_are_loaded_after_the_optimizer_are_the_ones_stepped(folders, dtype, way):
    other = Actor.from_pretrained(folders(seed=1), dtype=dtype)
    actor, optimizer = trainable(folders(), dtype=dtype)
    if way == "load_weights":
        actor.load_weights(weights(other))
    elif way == "load_state_dict":
        actor.load_state_dict(other.state_dict())
    else:
        for parameter, source in zip(actor.parameters(), other.parameters(), strict=True):
            parameter.data.copy_(source)
    backward(actor)
    optimizer.step()
    torch.testing.assert_close(weights(actor), after_one_step(folders(seed=1), dtype=dtype)[1])


def test_loading_the_same_bf16_weights_again_drops_what_the_masters_had_gained(folders):
    actor, optimizer = trainable(folders(), lr=1e-6, dtype=BF16)
    start = weights(actor)
    backward(actor)
    optimizer.step()
    actor.load_weights(start)
    assert all(torch.equal(owned.master, owned.weights.float()) for owned in optimizer.owned)


def test_weights_that_do_not_fit_change_nothing(folders):
    actor = Actor.from_pretrained(folders())
    before = weights(actor)
    wrong = {name: 2 * weight for name, weight in before.items()} | {
        "lm_head.weight": torch.ones(1)
    }
    with pytest.raises(ModelFileError, match=r"lm_head\.weight has shape"):
        actor.load_weights(wrong)
    torch.testing.assert_close(weights(actor), before)


@both_dtypes
@pytest.mark.parametrize("earlier_optimizer", [False, True])
def test_a_gradient_from_before_the_optimizer_is_kept(folders, dtype, earlier_optimizer):
    actor = Actor.from_pretrained(folders(), dtype=dtype)
    earlier = Optimizer(actor, lr=1.0) if earlier_optimizer else None
    backward(actor)
    norm = Optimizer(actor, lr=0.01).step()
    torch.testing.assert_close((norm, weights(actor)), after_one_step(folders(), dtype=dtype))
    if earlier:
        with pytest.raises(CallOrderError, match="a newer Optimizer"):
            earlier.step()


def test_an_optimizer_can_be_made_between_the_forward_and_the_backward_pass(folders):
    actor = Actor.from_pretrained(folders())
    loss = ref.token_loss(*actor.log_probs(*BATCH), **FIELDS).sum()
    optimizer = Optimizer(actor, lr=0.01)
    loss.backward()
    assert optimizer.step() == pytest.approx(after_one_step(folders())[0], rel=1e-5)


@both_dtypes
@pytest.mark.parametrize(
    "clear",
    [
        lambda actor, optimizer: optimizer.zero_grad(),
        lambda actor, optimizer: actor.zero_grad(),
        lambda actor, optimizer: actor.zero_grad(set_to_none=False),
        lambda actor, optimizer: torch.nn.Sequential(actor).zero_grad(),
    ],
)
def test_every_way_of_clearing_the_gradient_clears_it(folders, dtype, clear):
    actor, optimizer = trainable(folders(), dtype=dtype)
    backward(actor)
    clear(actor, optimizer)
    backward(actor)
    assert optimizer.step() == pytest.approx(after_one_step(folders(), dtype=dtype)[0])


def test_torchs_clipping_and_a_callers_own_penalty_reach_the_step(folders):
    actor, optimizer = trainable(folders())
    backward(actor)
    torch.nn.utils.clip_grad_norm_(actor.parameters(), 0.5)
    assert optimizer.step() == pytest.approx(0.5, rel=1e-4)
    norm = actor.model.decoder.final_layernorm.weight
    norm.sum().backward()
    assert optimizer.step() == pytest.approx(len(norm) ** 0.5)


def test_a_gradient_that_the_caller_keeps_is_not_overwritten(folders):
    actor, optimizer = trainable(folders())
    backward(actor)
    kept = [parameter.grad for parameter in actor.parameters()]
    optimizer.zero_grad()
    actor.backward(*BATCH, lambda log_probs, entropy: 0 * log_probs)
    for parameter, gradient in zip(actor.parameters(), kept, strict=True):
        parameter.grad = parameter.grad + gradient
    assert optimizer.step() == pytest.approx(after_one_step(folders())[0])


def test_a_step_without_a_gradient_changes_nothing(folders):
    actor, optimizer = trainable(folders())
    backward(actor)
    optimizer.step()
    before = weights(actor)
    torch.autograd.grad(actor.log_probs(*BATCH).log_probs.sum(), list(actor.parameters()))
    assert optimizer.step() == 0
    torch.testing.assert_close(weights(actor), before, rtol=0, atol=0)


def look_between_passes(folder, parallel):
    actor, optimizer = trainable(folder, parallel=parallel)
    backward(actor)
    once = optimizer.gradients()
    backward(actor)
    twice = optimizer.gradients()
    with pytest.raises(CallOrderError, match=r"use rlpack\.Optimizer"):
        torch.optim.SGD(actor.parameters(), lr=1).step()
    norm = optimizer.step()
    backward(actor)
    torch.nn.utils.clip_grad_norm_(actor.parameters(), 1.0)
    with pytest.raises(CallOrderError, match="only this rank's part"):
        optimizer.step()
    return once, twice, norm


@pytest.mark.parametrize("axes", [{}, {"tp": 2}, {"pp": 2}], ids=str)
def test_looking_at_the_gradient_on_several_ranks_changes_nothing(folders, axes):
    folder = folders(tie_word_embeddings=True)
    once, twice, norm = ranks.run(2, look_between_passes, folder, Parallel(**axes))[0]
    ref.assert_same_gradients(twice, {name: 2 * gradient for name, gradient in once.items()})
    assert norm == pytest.approx(2 * after_one_step(folder)[0], rel=1e-5)


@pytest.mark.parametrize("way", ["one call", "many calls", "autograd"])
def test_512_micro_batches_in_bf16_are_summed_in_fp32(folders, way):
    options = dict(dtype=BF16, recipe="none", max_tokens=4, share_prefix=False)
    actor = Actor.from_pretrained(folders(num_hidden_layers=1), **options)
    sample = torch.arange(4)[None]

    def add(ids):
        if way == "autograd":
            actor.log_probs(ids).log_probs.sum().backward()
        else:
            actor.backward(ids, None, None, lambda log_probs, entropy: log_probs)

    add(sample)
    expected = {name: 512 * gradient for name, gradient in actor.gradients().items()}
    actor.zero_grad()
    for ids in [sample] * 512 if way == "many calls" else [sample.expand(512, -1)]:
        add(ids)
    ref.assert_same_gradients(actor.gradients(), expected, tolerance=1e-4)
    assert all(parameter.grad.dtype == BF16 for parameter in actor.parameters())


@both_dtypes
def test_torchs_own_optimizer_trains_on_one_rank(folders, dtype):
    actor = Actor.from_pretrained(folders(), dtype=dtype)
    optimizer = torch.optim.AdamW(actor.parameters(), lr=1e-3)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(float(backward(actor).loss))
        optimizer.step()
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0]


@pytest.mark.parametrize("recompute", [False, True])
def test_a_frozen_embedding_stays_and_the_rest_still_learns(folders, recompute):
    actor = Actor.from_pretrained(folders(), recompute=recompute)
    optimizer = Optimizer(actor, lr=0.01, weight_decay=0.1)
    actor.model.embedding.requires_grad_(False)
    before = weights(actor)
    backward(actor)
    expected = ref.update(folders(), *BATCH)[2]
    expected["model.embed_tokens.weight"].zero_()
    ref.assert_same_gradients(optimizer.gradients(), expected)
    optimizer.step()
    unchanged = [
        name for name, weight in weights(actor).items() if torch.equal(weight, before[name])
    ]
    assert unchanged == ["model.embed_tokens.weight"]


def test_what_an_optimizer_cannot_follow_is_refused(folders):
    actor = Actor.from_pretrained(folders())
    actor.model.embedding.requires_grad_(False)
    optimizer = Optimizer(actor, lr=0.01)
    actor.requires_grad_(True)
    with pytest.raises(CallOrderError, match="was frozen"):
        optimizer.step()
    with pytest.raises(CallOrderError, match=r"cast to torch\.bfloat16"):
        backward(actor.to(BF16))


@both_dtypes
def test_a_graph_from_before_a_step_is_refused(folders, dtype):
    actor, optimizer = trainable(folders(), dtype=dtype)
    stale = actor.log_probs(*BATCH).log_probs.sum()
    backward(actor)
    optimizer.step()
    with pytest.raises(RuntimeError, match=r"in place|inplace"):
        stale.backward()


def test_half_of_a_failed_pass_never_reaches_the_weights(folders):
    actor, optimizer = trainable(folders(), recipe="none", max_tokens=128, share_prefix=False)
    calls = []

    def fail_in_the_second_micro_batch(*_):
        calls.append(None)
        if len(calls) == 2:
            raise torch.OutOfMemoryError

    def failed_pass():
        calls.clear()
        hook = actor.model.decoder.register_forward_hook(fail_in_the_second_micro_batch)
        with hook, pytest.raises(torch.OutOfMemoryError):
            backward(actor)

    failed_pass()
    backward(actor)
    assert optimizer.step(lr=0) == pytest.approx(after_one_step(folders())[0], rel=1e-5)
    backward(actor)
    failed_pass()
    with pytest.raises(CallOrderError, match="failed halfway"):
        optimizer.step()
    optimizer.zero_grad()
    backward(actor)
    assert optimizer.step() == pytest.approx(after_one_step(folders())[0], rel=1e-5)


@pytest.mark.parametrize("add_gradient", [backward, autograd_backward])
def test_autocast_changes_nothing(folders, add_gradient):
    actor = Actor.from_pretrained(folders())
    with torch.autocast("cpu", BF16):
        if add_gradient is backward:
            backward(actor)
        out = actor.log_probs(*BATCH)
    if add_gradient is autograd_backward:
        ref.token_loss(*out, **FIELDS).sum().backward()
    ref.assert_same_gradients(actor.gradients(), ref.update(folders(), *BATCH)[2])


def rewritten(source, target, change):
    (target / "config.json").write_bytes((source / "config.json").read_bytes())
    stored = load_file(source / "model.safetensors")
    change(stored)
    save_file(stored, target / "model.safetensors", {"format": "pt"})
    return target


def test_a_stored_head_wins_over_a_config_that_says_tied(folders, tmp_path):
    head = torch.randn(ref.VOCAB, 64, generator=torch.Generator().manual_seed(0))
    tied = folders(tie_word_embeddings=True)
    folder = rewritten(tied, tmp_path, lambda stored: stored.update({"lm_head.weight": head}))
    expected = ref.log_probs(AutoModelForCausalLM.from_pretrained(folder), *BATCH)[0].detach()
    actor = Actor.from_pretrained(folder)
    assert ref.relative(actor.log_probs(*BATCH).log_probs, expected) < 1e-5
    actor.save_pretrained(tmp_path / "export")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert torch.equal(exported.lm_head.weight, head)
    with pytest.raises(ModelFileError, match="embeddings are tied"):
        Actor.from_pretrained(tied).load_weights(weights(actor))


def test_tied_embeddings_may_be_stored_under_the_heads_name(folders, tmp_path):
    def rename(stored):
        stored["lm_head.weight"] = stored.pop("model.embed_tokens.weight")

    tied = folders(tie_word_embeddings=True)
    actor = Actor.from_pretrained(rewritten(tied, tmp_path, rename))
    torch.testing.assert_close(weights(actor), load_file(tied / "model.safetensors"))


def test_only_named_environment_variables_are_ever_touched(monkeypatch):
    touched = set()
    monkeypatch.setenv("KEPT", "before")
    monkeypatch.setattr(os, "putenv", lambda name, value: touched.add(name))
    monkeypatch.setattr(os, "unsetenv", touched.add)
    with environment_with({"KEPT": "during", "ADDED": "during"}):
        assert os.environ["KEPT"] == os.environ["ADDED"] == "during"
    assert touched == {b"KEPT", b"ADDED"}
    assert os.environ["KEPT"] == "before" and "ADDED" not in os.environ


def test_making_an_actor_changes_no_warning_filter_and_removes_no_variable(folders):
    code = f"""
import os, warnings, torch, transformers.models.llama.modeling_llama
filters, removed, names = list(warnings.filters), set(), set(os.environb)
os.unsetenv = removed.add
import rlpack
rlpack.Optimizer, rlpack.Actor
assert warnings.filters == filters
rlpack.Actor.from_pretrained({str(folders())!r})
assert not removed & names
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr


@pytest.mark.parametrize("version", ["0.15.3", "0.22.0rc0", "1.0.0"])
def test_a_megatron_that_was_never_tested_is_refused(version):
    with pytest.raises(VersionError, match=f"but {version} is installed"):
        compat.check_version(version)
