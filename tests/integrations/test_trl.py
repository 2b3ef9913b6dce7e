"""rlpack's trainers beside TRL's own, from the same seed and so on the same completions."""

import random
from types import SimpleNamespace

import pytest
import torch

from rlpack.integrations import notices
from tests import ranks
from tests import reference as ref

pytestmark = pytest.mark.frameworks

LORA = dict(r=4, target_modules="all-linear", init_lora_weights="gaussian")


def sevens(completions, **_):
    return [text.count("7") + len(text) / 8 for text in completions]


def dataset(kind):
    from datasets import Dataset

    rng = random.Random(0)

    def digits(fewest, most):
        return "".join(rng.choices("0123456789", k=rng.randint(fewest, most)))

    rows = [{"prompt": digits(40, 60)} for _ in range(32)]
    if kind == "DPO":
        rows = [row | {"chosen": digits(1, 8), "rejected": digits(1, 8)} for row in rows]
    return Dataset.from_list(rows)


def train(is_ours, kind, folder, output, lora=None, mixin=None, **settings):
    """Two steps of SGD, in which a difference of weights is a difference of gradients."""
    import trl
    from peft import LoraConfig

    from rlpack.integrations import trl as ours

    defaults = dict(
        max_steps=2,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=4,
        optim="sgd",
        learning_rate=0.1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        bf16=False,
        use_cpu=True,
        disable_tqdm=True,
    )
    arguments = {"train_dataset": dataset(kind), "peft_config": lora and LoraConfig(**lora)}
    if "eval_steps" in settings:
        arguments["eval_dataset"] = dataset(kind).select(range(4))
    if kind != "DPO":
        defaults |= dict(num_generations=4, max_completion_length=8)
        arguments["reward_funcs"] = sevens
    config = getattr(trl, f"{kind}Config")(str(output), **defaults | settings)
    torch.manual_seed(0)
    trainer_class = getattr(ours if is_ours else trl, f"{kind}Trainer")
    if mixin is not None:
        trainer_class = type("Derived", (mixin, trainer_class), {})
    trainer = trainer_class(str(folder), args=config, **arguments)

    rows = []

    def count(embedding, inputs):
        if torch.is_grad_enabled():
            rows.append(inputs[0].numel())

    def weights():
        return torch.cat([p.detach().flatten() for p in trainer.model.parameters()])

    trainer.model.get_input_embeddings().register_forward_pre_hook(count)
    start = weights()
    trainer.train()
    return SimpleNamespace(change=weights() - start, rows=rows, log=trainer.state.log_history)


def compare(*args, tolerance=1e-4, **settings):
    """Our rows over TRL's, after a check that both learn and log the same."""
    notices.say.cache_clear()
    stock = train(False, *args, **settings)
    ours = train(True, *args, **settings)
    assert stock.change.norm() > 1e-3
    assert ref.relative(ours.change, stock.change) < tolerance
    assert ours.log[0].keys() == stock.log[0].keys()
    for name in stock.log[0].keys() & {"grad_norm", "aux_loss", "logits/chosen", "logps/chosen"}:
        assert ours.log[0][name] == pytest.approx(stock.log[0][name], rel=tolerance), name
    assert max(ours.rows) <= max(stock.rows)
    return sum(ours.rows) / sum(stock.rows)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        dict(beta=0.1, temperature=0.7, loss_type="grpo"),
        dict(steps_per_generation=8, loss_type="dr_grpo"),
        dict(steps_per_generation=2, loss_type="sapo"),
        dict(num_iterations=2, importance_sampling_level="sequence", loss_type="luspo"),
        dict(loss_type="cispo", mask_truncated_completions=False, gradient_checkpointing=False),
        dict(loss_type="vespo", cast_lm_head_to_fp32=True),
        dict(lora=LORA, beta=0.1),
        dict(lora=LORA | {"modules_to_save": ["lm_head"]}),
    ],
    ids=lambda settings: ", ".join(settings),
)
def test_grpo_learns_the_same_from_fewer_rows(chat_model, tmp_path, caplog, settings):
    rows = compare("GRPO", chat_model, tmp_path, **settings)
    assert rows < (0.65 if settings.get("steps_per_generation") == 8 else 0.4)
    assert "rlpack" not in caplog.text


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gpt_oss"])
def test_grpo_on_a_hybrid_and_on_attention_sinks(chat_models, tmp_path, family):
    assert compare("GRPO", chat_models(family), tmp_path) < 0.9


def test_micro_batches_run_together_in_the_rows_that_sharing_frees(chat_model, tmp_path):
    assert len(train(True, "GRPO", chat_model, tmp_path, max_steps=1).rows) == 2


def test_a_subclass_keeps_its_changes_to_the_generated_batch(chat_model, tmp_path):
    class Contrary:
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            return batch | {"advantages": -batch["advantages"]}

    assert compare("GRPO", chat_model, tmp_path, mixin=Contrary) < 0.4


def test_rloo_learns_the_same_from_fewer_rows(chat_model, tmp_path):
    assert compare("RLOO", chat_model, tmp_path) < 0.4


@pytest.mark.parametrize(
    "settings",
    [{}, dict(precompute_ref_log_probs=True), dict(use_weighting=True), dict(lora=LORA)],
    ids=lambda settings: ", ".join(settings),
)
def test_dpo_learns_the_same_from_fewer_rows(chat_model, tmp_path, settings):
    assert compare("DPO", chat_model, tmp_path, **settings) < 0.6


def test_a_head_that_scales_its_logits_is_shared_too(chat_models, tmp_path):
    assert compare("GRPO", chat_models("granite", logits_scaling=4.0), tmp_path) < 0.4


def test_an_fp32_head_under_autocast(chat_model, tmp_path):
    settings = dict(bf16=True, cast_lm_head_to_fp32=True, max_steps=1)
    assert compare("GRPO", chat_model, tmp_path, tolerance=0.05, **settings) < 0.4


@pytest.mark.parametrize("kind", ["GRPO", "DPO"])
def test_a_router_loss_counts_a_shared_token_for_each_sample(chat_models, tmp_path, kind):
    folder = chat_models("qwen3_moe", router_aux_loss_coef=1.0)
    assert compare(kind, folder, tmp_path, gradient_accumulation_steps=1) < 0.6


@pytest.mark.parametrize(
    ("settings", "named"),
    [(dict(loss_type="bnpo"), "loss_type=bnpo"), (dict(top_entropy_quantile=0.5), "top_entropy")],
)
def test_a_loss_that_depends_on_its_micro_batch_keeps_trls(
    chat_model, tmp_path, caplog, settings, named
):
    assert 0.4 < compare("GRPO", chat_model, tmp_path, **settings) < 1
    assert caplog.text.count(named) == 1


def test_lora_with_dropout_is_left_to_trl(chat_model, tmp_path, caplog):
    assert compare("GRPO", chat_model, tmp_path, lora=LORA | {"lora_dropout": 0.3}) == 1
    assert caplog.text.count("rlpack: ") == 1
    assert "disable_dropout=True" in caplog.text


def test_an_input_that_is_not_text_ends_the_packing(chat_model, caplog):
    from transformers import AutoModelForCausalLM
    from trl.trainer.utils import add_fused_lm_head

    from rlpack.integrations.trl.packed_calls import PackedCalls

    model = AutoModelForCausalLM.from_pretrained(chat_model)
    add_fused_lm_head(model)
    rows = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, x: rows.append(x[0].numel()))
    ids = torch.arange(40).expand(2, -1)
    text = dict(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids, fused_lm_head=True)
    notices.say.cache_clear()
    with PackedCalls(ids.device).of(model):
        for extra in {}, {"pixel_values": torch.zeros(1)}, {}:
            model(**text, **extra)
    assert rows[-3:] == [39, 80, 80]
    assert caplog.text.count("pixel_values") == 1


def on_a_rank(folder, output):
    import os

    place = str(torch.distributed.get_rank())
    os.environ.update(RANK=place, LOCAL_RANK=place, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    evaluation = dict(eval_strategy="steps", eval_steps=1, per_device_eval_batch_size=4)
    return compare("GRPO", folder, output, beta=0.1, **evaluation)


def test_two_ranks_of_ddp_learn_the_same_and_evaluate(chat_model, tmp_path):
    assert max(ranks.run(2, on_a_rank, chat_model, tmp_path)) < 0.4
