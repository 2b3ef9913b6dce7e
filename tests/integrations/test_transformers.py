import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rlpack.integrations.transformers import log_probs
from tests import ranks
from tests import reference as ref

BATCH = ref.batch([[*range(100), *range(100), *tail] for tail in ref.random_tree(1, count=4)])
BF16 = torch.bfloat16


def loss(out):
    return ref.token_loss(*out, ref.advantages(BATCH[0])).sum()


@pytest.mark.parametrize(
    ("family", "checkpointing"), [("llama", False), ("qwen3", True), ("qwen3_moe", False)]
)
def test_matches_the_unpacked_model_from_fewer_rows(folders, family, checkpointing):
    _, expected, gradients = ref.update(folders(family), *BATCH, 0.7)
    model, rows = AutoModelForCausalLM.from_pretrained(folders(family)).train(), []
    model.model.norm.register_forward_hook(lambda _, __, out: rows.append(out.shape[1]))
    if checkpointing:
        model.gradient_checkpointing_enable()
    loss(out := log_probs(model, *BATCH, temperature=0.7)).backward()
    assert ref.relative(torch.stack(out), expected) < 1e-5 and rows[0] < BATCH[1].sum() / 2
    ref.assert_same_gradients(ref.gradients(model), gradients)
    assert torch.equal(
        ref.log_probs(model, *BATCH, 0.7), expected
    )  # the model still runs by itself


def test_smollm2_matches_the_padded_model(smol):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32),
        AutoTokenizer.from_pretrained(smol),
    )
    texts = [
        "The three largest cities of France, by population, are " + end
        for end in ("Paris, Lyon and Nice.", "big")
    ]
    ids, mask = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt").values()
    with torch.no_grad():
        expected = (
            model(ids, mask)
            .logits[:, :-1]
            .double()
            .log_softmax(-1)
            .gather(2, ids[:, 1:, None])[..., 0]
        )
        assert (
            log_probs(model, ids, mask).log_probs[:, 1:] - expected * mask[:, 1:]
        ).abs().max() < 1e-4


def test_autocast(folders):
    model = AutoModelForCausalLM.from_pretrained(folders())
    with torch.autocast("cpu", torch.bfloat16):
        out = log_probs(model, *BATCH)
    loss(out).backward()
    assert ref.relative(torch.stack(out), ref.update(folders(), *BATCH)[1]) < 2e-2


def sharded(folder, **precision):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model, mesh = (
        AutoModelForCausalLM.from_pretrained(folder),
        torch.distributed.init_device_mesh("cpu", (2,)),
    )
    for module in *model.model.layers, model:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(**precision))
    loss(out := log_probs(model, *BATCH)).backward()
    return out.log_probs.detach(), {
        name: gradient.full_tensor() for name, gradient in ref.gradients(model).items()
    }


def wrapped(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    ddp = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    (
        2 * torch.distributed.get_rank() * loss(log_probs(ddp, *BATCH))
    ).backward()  # right only once averaged
    return (
        ref.gradients(model),
        sharded(folder),
        sharded(folder, param_dtype=BF16, output_dtype=BF16),
    )


def test_ddp_and_fsdp(folders):
    replicated, (_, precise), (values, mixed) = ranks.run(2, wrapped, folders())[0]
    expected = ref.update(folders(), *BATCH)[2]
    ref.assert_same_gradients(replicated, expected)
    ref.assert_same_gradients(precise, expected)
    assert max(ref.relative(mixed[name], expected[name]) for name in expected) < 0.1
    assert values.dtype == torch.float32 and not torch.equal(values, values.to(BF16).float())


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mistral", {"sliding_window": 16}, "sliding_window"),
        ("gemma2", {}, "softcap"),
        ("deepseek_v3", {}, "latent attention"),
        ("granite", {"logits_scaling": 2.0}, "scales or caps its logits"),
        ("llama", {"attention_dropout": 0.1}, "dropout"),
        ("gpt2", {"attn_pdrop": 0.0}, "dropout on a shared prefix"),
    ],
)
def test_a_model_that_would_be_wrong_is_refused(family, changes, message):
    shape = dict(
        hidden_size=64,
        intermediate_size=512,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
    )
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, vocab_size=128, **shape, **changes)
    )
    with pytest.raises(ValueError, match=message):
        log_probs(model, *BATCH)


@pytest.mark.frameworks
def test_trl_trains_alike_on_rlpack(smol):
    from examples import trl_grpo

    class Padded(trl_grpo.GRPOTrainer):
        def _get_per_token_logps_and_entropies(self, model, ids, mask, keep, *_, **__):
            return *ref.log_probs(model, ids, mask, mask)[:, :, -keep:], None

    packed, padded = (
        trl_grpo.train(str(smol), kind, steps=1)[0] for kind in (trl_grpo.PackedGRPOTrainer, Padded)
    )
    assert packed["grad_norm"] > 0 and packed["grad_norm"] == pytest.approx(
        padded["grad_norm"], rel=1e-3
    )
