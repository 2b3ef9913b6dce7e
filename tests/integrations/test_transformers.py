import copy
import gc
import logging
import weakref

import peft
import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from rlpack.errors import InputError, UnsupportedError
from rlpack.integrations.transformers import check, log_probs
from rlpack.packing.spec import Spec
from tests import ranks
from tests import reference as ref
from tests.integrations import small_models
from tests.integrations.small_models import SHORT, assert_exact, small_model

BATCH = ref.batch([[*range(100), *range(100), *tail] for tail in ref.random_tree(1, count=4)])
TOKENS = BATCH[1].sum()
BF16 = torch.bfloat16


def loss(out):
    return ref.token_loss(*out, ref.advantages(BATCH[0])).sum()


def head_inputs(model):
    """A list that gains what the LM head is given in each call."""
    inputs = []
    head = model.get_output_embeddings()
    head.register_forward_pre_hook(lambda _, args: inputs.append(args[0].detach()))
    return inputs


def rows_computed(model):
    inputs = head_inputs(model)
    log_probs(model, *BATCH)
    return inputs[-1].shape[1]


@pytest.mark.parametrize(
    ("family", "checkpointing"), [("llama", False), ("qwen3", True), ("qwen3_moe", False)]
)
def test_matches_the_unpacked_model_from_fewer_rows(folders, family, checkpointing):
    _, expected, gradients = ref.update(folders(family), *BATCH, 0.7)
    model = AutoModelForCausalLM.from_pretrained(folders(family)).train()
    if checkpointing:
        model.gradient_checkpointing_enable()

    out = log_probs(model, *BATCH, temperature=0.7)
    loss(out).backward()

    assert ref.relative(torch.stack(out), expected) < 1e-5
    ref.assert_same_gradients(ref.gradients(model), gradients)
    assert rows_computed(model) < TOKENS / 2


def test_smollm2_matches_the_padded_model(smol):
    model = AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(smol)
    opening = "The three largest cities of France, by population, are "
    texts = [opening + "Paris, Lyon and Nice.", opening + "big"]
    ids, mask = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt").values()

    with torch.no_grad():
        every = model(ids, mask).logits[:, :-1].double().log_softmax(-1)
        actual = log_probs(model, ids, mask).log_probs[:, 1:]

    expected = every.gather(2, ids[:, 1:, None])[..., 0] * mask[:, 1:]
    assert (actual - expected).abs().max() < 1e-4


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_models_other_calls_are_unchanged(implementation, reentrant):
    model = small_model("mistral", SHORT, attn_implementation=implementation).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    before = model(BATCH[0]).logits

    assert_exact(model)

    assert model.config._attn_implementation == implementation
    assert torch.equal(model(BATCH[0]).logits, before)
    assert_exact(copy.deepcopy(model))


def test_two_calls_share_one_backward_pass_under_checkpointing():
    model = small_model("mistral", SHORT).train()
    model.gradient_checkpointing_enable()

    def in_halves(model, *batch):
        first = log_probs(model, *(x[:2] for x in batch))
        second = log_probs(model, *(x[2:] for x in batch))
        return torch.cat([torch.stack(first), torch.stack(second)], 1)

    _, gradient = small_models.scores_and_gradient(model, in_halves, BATCH)
    _, expected = small_models.scores_and_gradient(model, ref.log_probs, BATCH)
    assert ref.relative(gradient, expected) < 1e-4


def test_a_compiled_model_is_exact():
    assert_exact(torch.compile(small_model("mistral", SHORT, num_hidden_layers=1), backend="eager"))


def test_a_batch_with_nothing_to_score_gives_zeros():
    ids, mask, _ = BATCH
    out = log_probs(small_model("mistral", SHORT), ids, mask, torch.zeros_like(mask))
    loss(out).backward()
    assert not torch.stack(out).any()


def test_a_token_that_the_head_lacks_may_be_read_but_not_scored():
    model = small_model("apertus1p5_text", output_vocab_size=16)
    ids = torch.tensor([[3, 100, 4, 5]])
    assert log_probs(model, ids, response_mask=torch.tensor([[0, 0, 1, 1]])).log_probs.sum() < 0
    with pytest.raises(ValueError, match="100"):
        log_probs(model, ids)


def test_context_parallelism_is_refused():
    with pytest.raises(InputError, match="cp is 2"):
        log_probs(small_model("llama"), *BATCH, spec=Spec(cp=2))


# Precision


def test_autocast(folders):
    model = AutoModelForCausalLM.from_pretrained(folders())
    _, expected, gradients = ref.update(folders(), *BATCH)

    with torch.autocast("cpu", BF16):
        out = log_probs(model, *BATCH)
    loss(out).backward()

    assert ref.relative(torch.stack(out), expected) < 2e-2
    ref.assert_same_gradients(ref.gradients(model), gradients, tolerance=0.1)


def widen_weight(model):
    model.to(BF16).lm_head.float()


def widen_forward(model):
    head = model.lm_head
    head.forward = lambda hidden: torch.nn.functional.linear(hidden.float(), head.weight)


@pytest.mark.parametrize("widen", [widen_weight, widen_forward])
def test_an_fp32_head_stays_fp32_under_autocast(widen):
    model = small_model("llama")
    widen(model)
    inputs = head_inputs(model)
    ids = BATCH[0][:1]

    with torch.autocast("cpu", BF16):
        actual = log_probs(model, ids).log_probs[0, 1:]

    every = (inputs[-1][0, :-1].float() @ model.lm_head.weight.T).log_softmax(-1)
    assert (actual - every.gather(1, ids[0, 1:, None])[:, 0]).abs().max() < 1e-5


def test_layers_that_need_aligned_rows_get_them_in_the_check_too():
    model = small_model("llama")
    inputs = head_inputs(model)
    log_probs(model, *BATCH, spec=Spec(recipe="blockwise"))
    assert [hidden.shape[1] % 16 for hidden in inputs] == [0, 0, 0]


# Kinds of model


@pytest.mark.parametrize("model_type", ["gemma3", "gemma4", "nemotron", "deepseek_v3", "granite"])
def test_models_with_unusual_plumbing_are_exact(model_type):
    assert_exact(small_model(model_type, SHORT))


def test_a_vision_language_model_is_exact_on_text():
    model = small_model("qwen3_vl", auto_class=AutoModelForImageTextToText)
    assert_exact(model)


@pytest.mark.parametrize("spec", [Spec(recipe="none"), Spec(sequence_multiple=8)])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("mistral", {}), ("llama4_text", {"attn_temperature_tuning": False})],
    ids=["sliding", "chunked"],
)
def test_samples_longer_than_the_window_are_exact_and_still_share(model_type, settings, spec):
    model = small_model(model_type, SHORT, **settings)
    assert_exact(model, BATCH, spec=spec)
    assert rows_computed(model) < TOKENS / 2


@pytest.mark.parametrize("length", [SHORT - 1, SHORT, SHORT + 1, SHORT + 2])
def test_samples_about_as_long_as_the_window_are_exact(length):
    assert_exact(small_model("mistral", SHORT), ref.batch([list(range(length))]))


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("zamba", {}, "a recurrence other than"),
        ("deepseek_v32", {}, "indexed_attention"),
        ("bart", {}, "position from its row"),
        ("mixtral", {"output_router_logits": True}, "output_router_logits"),
    ],
)
def test_a_model_that_would_be_wrong_is_refused_by_name(model_type, settings, message):
    model = small_model(model_type, **settings)
    before = model(BATCH[0]).logits

    with pytest.raises(UnsupportedError, match=f"{type(model).__name__}.*{message}"):
        check(model)
    with pytest.raises(UnsupportedError, match=message):
        log_probs(model, torch.tensor([[5, 6]]))

    assert torch.equal(model(BATCH[0]).logits, before)


def test_a_module_without_a_language_model_is_refused():
    with pytest.raises(UnsupportedError, match="Linear is not"):
        check(torch.nn.Linear(2, 2))


@pytest.mark.parametrize(
    "mix",
    [lambda x: x + x.roll(1, 1), lambda x: x + x.mean(1, keepdim=True)],
    ids=["shift", "mean"],
)
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_an_unknown_layer_that_mixes_tokens_is_refused(mix, dtype):
    model = small_model("llama").to(dtype)
    model.model.layers[1].mlp.register_forward_hook(lambda _, args, out: mix(out))
    with pytest.raises(UnsupportedError, match="outside attention"):
        check(model)


def test_a_head_that_is_changed_later_is_checked_again():
    model = small_model("llama")
    check(model)
    head = model.lm_head
    head.forward = lambda hidden: 30 * torch.tanh(hidden @ head.weight.T / 30)
    with pytest.raises(UnsupportedError, match="changes its logits"):
        log_probs(model, *BATCH)


def test_activated_lora_is_refused_while_it_still_changes_nothing():
    config = peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[20, 21])
    model = peft.get_peft_model(small_model("llama"), config)
    with model.disable_adapter(), pytest.raises(UnsupportedError, match="alora_invocation_tokens"):
        log_probs(model, *BATCH)


# Dropout


def lora_with_dropout():
    config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1)
    return peft.get_peft_model(small_model("llama"), config)


@pytest.mark.parametrize(
    "build",
    [
        lora_with_dropout,
        lambda: small_model("llama", attention_dropout=0.1),
        lambda: small_model("starcoder2", residual_dropout=0.1),
        lambda: small_model("mixtral", router_jitter_noise=0.1),
        lambda: peft.get_peft_model(small_model("llama"), peft.PveraConfig(r=4)),
    ],
    ids=["lora", "attention", "functional", "router", "pvera"],
)
def test_dropout_is_logged_at_the_first_call_and_stops_sharing_in_training(build, caplog):
    model = build().eval()
    with caplog.at_level(logging.WARNING, "rlpack"):
        assert rows_computed(model) < TOKENS / 2
        assert caplog.text.count("shares no prefixes") == 1
        assert rows_computed(model.train()) == TOKENS
        assert caplog.text.count("shares no prefixes") == 1


def test_dropout_that_a_trainer_turned_off_does_not_stop_sharing():
    model = lora_with_dropout().train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    assert rows_computed(model) < TOKENS / 2


def test_attention_dropout_has_the_gradient_of_what_it_dropped():
    model = small_model("llama", attention_dropout=0.5).train()
    weight = model.model.layers[0].self_attn.v_proj.weight

    def seeded_loss():
        torch.manual_seed(0)
        return loss(log_probs(model, *BATCH))

    start = seeded_loss()
    start.backward()
    slope = weight.grad.norm()
    step = 1e-3
    weight.data += step * weight.grad / slope
    above = seeded_loss()
    weight.data -= 2 * step * weight.grad / slope
    below = seeded_loss()

    assert ((above - below) / (2 * step)).item() == pytest.approx(slope.item(), rel=0.02)
    assert (start - loss(log_probs(model.eval(), *BATCH))).abs() > 0.1


# The check itself


def test_the_check_runs_once_and_leaves_no_trace():
    model = small_model("gpt2", resid_pdrop=0.1).train()
    model.transformer.h[0].eval()
    modes = [module.training for module in model.modules()]
    generator_state = torch.get_rng_state()
    inputs = head_inputs(model)

    check(model)
    check(model)

    assert len(inputs) == 2
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert [module.training for module in model.modules()] == modes
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_checked_model_can_be_freed():
    model = small_model("gpt2", resid_pdrop=0.1)
    log_probs(model, *BATCH)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


# Several ranks


def replicated(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    ddp = DistributedDataParallel(model, find_unused_parameters=True)
    rank = torch.distributed.get_rank()
    if rank == 0:
        check(ddp)  # needs no other rank
    # The gradient is right only once the ranks have averaged it.
    (2 * rank * loss(log_probs(ddp, *BATCH))).backward()
    return ref.gradients(model)


def sharded(folder, head_is_a_unit=False, **precision):
    model = AutoModelForCausalLM.from_pretrained(folder).train()
    model.gradient_checkpointing_enable()
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    heads = [model.lm_head] if head_is_a_unit else []
    for module in *model.model.layers, *heads, model:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(**precision))

    shards = [id(parameter) for parameter in model.parameters()]
    check(model)
    assert [id(parameter) for parameter in model.parameters()] == shards

    out = log_probs(model, *BATCH)
    loss(out).backward()
    gradients = {name: shard.full_tensor() for name, shard in ref.gradients(model).items()}
    return out.log_probs.detach(), gradients


def every_wrapper(folder):
    half = dict(param_dtype=BF16, output_dtype=BF16)
    return {
        "ddp": replicated(folder),
        "fsdp": sharded(folder),
        "bf16": sharded(folder, **half),
        "bf16_head_unit": sharded(folder, head_is_a_unit=True, **half),
    }


@pytest.fixture(scope="module")
def wrapped(folders):
    return ranks.run(2, every_wrapper, folders())[0]


def test_ddp_and_fsdp_give_the_unwrapped_gradients(folders, wrapped):
    _, _, expected = ref.update(folders(), *BATCH)
    ref.assert_same_gradients(wrapped["ddp"], expected)
    ref.assert_same_gradients(wrapped["fsdp"][1], expected)


@pytest.mark.parametrize("layout", ["bf16", "bf16_head_unit"])
def test_fsdp_with_bf16_outputs_does_not_round_the_log_probs(folders, wrapped, layout):
    _, expected, expected_gradients = ref.update(folders(), *BATCH)
    values, gradients = wrapped[layout]
    ref.assert_same_gradients(gradients, expected_gradients, tolerance=0.1)
    assert ref.relative(values, expected[0]) < 2e-2
    assert values.dtype == torch.float32
    assert not torch.equal(values, values.to(BF16).float())
