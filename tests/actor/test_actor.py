import dataclasses
import math

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import rlpack
from rlpack import Actor, Critic, Optimizer
from rlpack.packing.cost import ALWAYS_SHARE
from tests import reference as ref

MODELS = {
    "llama": ("llama", {}),
    "llama3-rope": (
        "llama",
        dict(
            rope_parameters=dict(
                rope_type="llama3",
                rope_theta=1e4,
                factor=8.0,
                low_freq_factor=1.0,
                high_freq_factor=4.0,
                original_max_position_embeddings=32,
            )
        ),
    ),
    "qwen2-tied": (
        "qwen2",
        dict(tie_word_embeddings=True, rope_parameters=dict(rope_type="linear", factor=2.0)),
    ),
    "qwen3-yarn": ("qwen3", dict(head_dim=32, rope_parameters=dict(rope_type="yarn", factor=4.0))),
    "moe": ("qwen3_moe", {}),
    "moe-raw-weights": ("qwen3_moe", dict(norm_topk_prob=False)),
}
BATCH = ref.batch(ref.random_tree(1))
FIELDS = {"advantage": ref.advantages(BATCH[0])}


def sharing(model):
    model.packing = dataclasses.replace(model.packing, cost=ALWAYS_SHARE)
    return model


@pytest.mark.parametrize("layout", ["thd", "bshd"])
@pytest.mark.parametrize("name", MODELS)
def test_matches_transformers(folders, name, layout):
    folder = folders(MODELS[name][0], **MODELS[name][1])
    _, expected, gradients = ref.update(folder, *BATCH, 0.7)
    actor = sharing(Actor.from_pretrained(folder, layout=layout))
    out = actor.log_probs(*BATCH, temperature=0.7)
    ref.token_loss(*out, **FIELDS).sum().backward()
    assert ref.relative(torch.stack(out), expected) < 1e-5
    ref.assert_same_gradients(actor.gradients(), gradients)


@pytest.mark.parametrize("seed", range(8))
def test_the_fused_update_on_random_trees_and_budgets(folders, seed):
    batch = ref.batch(ref.random_tree(seed, count=12), seed)
    loss, expected, gradients = ref.update(folders(), *batch, 0.7)
    budget = int(batch[1].sum(1).max()) * (1 + seed % 4)
    actor = Actor.from_pretrained(
        folders(), recipe="none", max_tokens=budget, recompute=seed % 2 == 1
    )
    temperature = torch.full(batch[0].shape, 0.7) if seed % 3 == 0 else 0.7
    fields = {"advantage": ref.advantages(batch[0])}
    out = sharing(actor).backward(*batch, ref.token_loss, fields, temperature=temperature)
    assert actor.last_plan.stored < batch[1].sum()
    assert (
        ref.relative(out.loss, loss) < 1e-5 and ref.relative(torch.stack(out[1:]), expected) < 1e-5
    )
    ref.assert_same_gradients(actor.gradients(), gradients)


def test_jagged_input_and_a_batch_with_nothing_to_predict(folders):
    actor, (ids, mask, _) = Actor.from_pretrained(folders()), BATCH
    samples = torch.nested.nested_tensor(
        [r[m > 0] for r, m in zip(ids, mask, strict=True)], layout=torch.jagged
    )
    assert torch.equal(
        actor.log_probs(samples).log_probs.values(), actor.log_probs(ids, mask).log_probs[mask > 0]
    )
    assert actor.backward(ids, mask * 0, mask * 0, ref.token_loss, FIELDS).loss == 0
    assert not any(gradient.any() for gradient in actor.gradients().values())


def test_smollm2_matches_transformers(smol):
    tokenizer = AutoTokenizer.from_pretrained(smol)
    prompt = (
        "A baker sells 12 loaves each morning and 7 each afternoon. "
        "How many does she sell in a week? "
    )
    texts = [
        prompt + "She sells 19 a day, so 133.",
        prompt + "12 + 7 = 19, times 7.",
        "Name a colour. Blue.",
    ]
    batch = ref.batch([tokenizer(text).input_ids for text in texts])
    _, expected, gradients = ref.update(smol, *batch)
    for layout in "thd", "bshd":
        actor = Actor.from_pretrained(smol, layout=layout)
        out = actor.backward(*batch, ref.token_loss, {"advantage": ref.advantages(batch[0])})
        actual = actor.gradients()
        whole = [
            torch.cat([found[name].flatten() for name in gradients]).double()
            for found in (actual, gradients)
        ]
        errors = (
            (out.log_probs - expected[0]).abs().max(),
            (whole[0] - whole[1]).norm() / whole[1].norm(),
        )
        assert errors[0] < 1e-4 and errors[1] < 1e-5


def test_critic_values_come_from_the_state_before_each_token(folders):
    critic, (ids, mask, response) = sharing(Critic.from_pretrained(folders())), BATCH
    assert not critic.values(*BATCH).any()
    weight = torch.nn.init.normal_(critic.model.output_layer.weight).detach()
    trunk, values = AutoModelForCausalLM.from_pretrained(folders()).model, critic.values(*BATCH)
    for row in mask.sum(1).gt(1).nonzero()[:, 0]:
        at = mask[row].nonzero()[:, 0]
        expected = (
            trunk(ids[row, at][None]).last_hidden_state[0, :-1] @ weight[0] * response[row, at[1:]]
        )
        torch.testing.assert_close(values[row, at[1:]], expected, atol=1e-4, rtol=1e-5)


def test_router_statistics_count_real_tokens_by_sample(folders):
    actor = sharing(Actor.from_pretrained(folders("qwen3_moe")))
    assert actor.router_counts(torch.arange(5)[None]).sum(1).tolist() == [10] * 4
    assert actor.last_plan.rows == [[16]]
    assert torch.equal(
        actor.router_counts(*BATCH[:2]), ref.router_loss(folders("qwen3_moe"), *BATCH[:2])[0]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_is_clipped_adamw_and_never_takes_a_nan(folders, dtype):
    actor = Actor.from_pretrained(folders(), dtype=dtype)
    optimizer, before = Optimizer(actor, lr=0.01), [p.detach().clone() for p in actor.parameters()]
    actor.backward(*BATCH, ref.token_loss, {"advantage": FIELDS["advantage"] * torch.nan})
    assert math.isnan(optimizer.step()) and all(map(torch.equal, actor.parameters(), before))
    actor.backward(*BATCH, ref.token_loss, FIELDS)
    for twin, parameter in zip(
        twins := [p.float() for p in before], actor.parameters(), strict=True
    ):
        twin.grad = parameter.main_grad.clone()
    assert optimizer.step() == pytest.approx(
        float(torch.nn.utils.clip_grad_norm_(twins, 1.0)), rel=1e-4
    )
    torch.optim.AdamW(twins, lr=0.01, weight_decay=0).step()
    torch.testing.assert_close(list(actor.parameters()), [twin.to(dtype) for twin in twins])


@pytest.mark.parametrize(
    ("family", "changes", "parallel", "message"),
    [
        ("gpt2", {}, {}, "model_type='gpt2'"),
        ("llama", {"mlp_bias": True}, {}, "mlp_bias"),
        ("llama", {"hidden_act": "gelu"}, {}, "hidden_act"),
        ("llama", {"attention_dropout": 0.1}, {}, "attention_dropout"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
            {},
            "rope_type='dynamic'",
        ),
        ("qwen2", {"use_sliding_window": True}, {}, "use_sliding_window"),
        ("llama", {}, {"tp": 3}, "tp=3 does not divide the model's num_attention_heads"),
        ("llama", {}, {"pp": 5}, "pp=5 does not divide"),
        ("llama", {}, {"ep": 2}, "dense"),
        ("llama", {}, {"tp": 2}, "1 running ranks"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(family, changes, parallel, message):
    with pytest.raises(ValueError, match=message):
        Actor(AutoConfig.for_model(family, **changes), parallel=rlpack.Parallel(**parallel))


def test_bad_batches_are_named(folders):
    actor = Actor.from_pretrained(folders(), max_tokens=128, layout="bshd")
    ids, mask, response = BATCH
    for arguments, message in [
        ((ids + 50, mask, response), "outside the vocabulary of 101"),
        ((ids, mask, response[:, 1:]), "response_mask has shape"),
        ((ids.float(), mask, response), "must be integers"),
        ((torch.ones(1, 130, dtype=torch.long),), "max_tokens=144 would fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            actor.log_probs(*arguments)
