"""verl's own workers with rlpack on and off. What verl computes by itself is the reference."""

import logging
import random
import subprocess
import sys
from importlib.metadata import version
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from rlpack.errors import VersionError
from rlpack.integrations import notices
from rlpack.integrations import verl as ours
from tests import ranks
from tests import reference as ref

pytestmark = pytest.mark.frameworks

SAMPLES = 12
BUDGET = 112
ACTOR = "actor_rollout_ref.actor"
MODEL = "actor_rollout_ref.model"
DYNAMIC = [
    f"{ACTOR}.use_dynamic_bsz=True",
    f"{ACTOR}.ppo_max_token_len_per_gpu={BUDGET}",
    f"{ACTOR}.optim.lr=0",
    f"{ACTOR}.optim.clip_grad=1e9",
    "critic.use_dynamic_bsz=True",
    f"critic.ppo_max_token_len_per_gpu={BUDGET}",
    "critic.optim.lr=0",
    "critic.optim.clip_grad=1e9",
]
FIXED = [
    f"{ACTOR}.use_dynamic_bsz=False",
    f"{ACTOR}.ppo_micro_batch_size_per_gpu=1",
    "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=2",
]


def share(rank, advantages=True):
    """Groups behind one head, with tool output. Each rank's tree has another shape."""
    rng = random.Random(rank)
    prompts = [[*range(40), *rng.choices(range(99), k=9 + 20 * rank)] for _ in range(3 - rank)]
    samples = []
    for number in range(SAMPLES):
        prompt = prompts[number % len(prompts)]
        response = rng.choices(range(99), k=rng.randint(2, 24))
        trained = [False] * len(prompt) + [True] + [rng.random() < 0.8 for _ in response[1:]]
        advantage = rng.gauss() if advantages and number % 4 else 0
        samples.append(SimpleNamespace(ids=prompt + response, trained=trained, advantage=advantage))
    return samples


def recorded_gradients(engine):
    """A list to which each optimizer step adds this rank's part of the gradient."""
    gradients = []
    step = engine.optimizer_step

    def recording():
        norm = step()
        groups = engine.optimizer.param_groups
        found = [p.grad for group in groups for p in group["params"] if p.grad is not None]
        local = [grad.to_local() if hasattr(grad, "to_local") else grad for grad in found]
        gradients.append(torch.cat([grad.flatten() for grad in local]))
        return norm

    engine.optimizer_step = recording
    return gradients


def on_and_off(folder, engine, changes, role="actor", options=None, advantages=(True, True)):
    from verl.utils.metric import reduce_metrics

    from tests.verl_on_cpu import workers

    config = workers.settings(*workers.overrides(folder, engine), *DYNAMIC, *changes)
    worker = (
        workers.critic_worker(config) if role == "critic" else workers.policy_worker(config, role)
    )
    rank = worker.engine.get_data_parallel_rank()
    data = workers.rollouts(share(rank, advantages[rank]))
    mask = data["response_mask"]
    torch.manual_seed(rank)
    for name in "old_log_probs", "ref_log_prob", "values", "returns":
        data[name] = workers.jagged(row * (torch.randn(len(row)) / 2 - 5) for row in mask.unbind())
    gradients = recorded_gradients(worker.engine)
    options = dict(options or {})
    if options.pop("temperatures", False):
        data["temperature"] = torch.linspace(0.5, 1.5, SAMPLES)
    else:
        options["temperature"] = 0.8

    results = []
    log = []
    notices.say.cache_clear()
    with mock.patch.object(logging.getLogger("rlpack"), "warning", log.append):
        for switch in ours.disable, ours.enable:
            switch()
            outputs = workers.infer(worker, data, **options | {"calculate_entropy": True})
            outputs = {name: output.values() * mask.values() for name, output in outputs.items()}
            metrics = None
            if role != "ref":
                size = SAMPLES * worker.engine.get_data_parallel_size()
                metrics = workers.update(worker, data, size, **options)
            results.append(SimpleNamespace(outputs=outputs, metrics=reduce_metrics(metrics or {})))
    ours.disable()
    return SimpleNamespace(off=results[0], on=results[1], gradients=gradients, log="\n".join(log))


def assert_same(result, tolerance=1e-5):
    assert result.on.outputs.keys() == result.off.outputs.keys()
    for name, expected in result.off.outputs.items():
        assert ref.relative(result.on.outputs[name], expected) < tolerance, name
    if result.gradients:
        expected, actual = result.gradients
        assert expected.norm() > 0
        assert ref.relative(actual, expected) < tolerance
    assert result.on.metrics.keys() >= result.off.metrics.keys()
    for name, expected in result.off.metrics.items():
        if name.endswith(("loss", "grad_norm")):
            assert result.on.metrics[name] == pytest.approx(expected, rel=10 * tolerance), name


def assert_shared(results):
    assert any(result.on.outputs for result in results)
    for result in results:
        assert_same(result)
        assert "verl computes" not in result.log
        metrics = result.on.metrics
        assert not metrics or metrics["rlpack/rows"] < 0.6 * metrics["rlpack/tokens"]


FSDP_CASES = {
    "fused": [f"{MODEL}.use_fused_kernels=True"],
    "plain": [f"{MODEL}.use_fused_kernels=False", f"{MODEL}.enable_gradient_checkpointing=False"],
    "fixed sizes": FIXED,
    "no sync": [f"++{ACTOR}.fsdp_config.use_no_sync_for_gradient_accumulation=True"],
    "lora": [f"{MODEL}.lora_rank=4"],
    "ulysses": [f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size=2"],
}


@pytest.mark.parametrize("engine", ["fsdp", "fsdp2"])
@pytest.mark.parametrize("case", FSDP_CASES)
def test_an_fsdp_actor_gets_verls_gradient(chat_model, engine, case):
    if (engine, case, version("verl")) == ("fsdp2", "fused", "0.9.1"):
        pytest.skip("verl's own fused head fails there on an untied model")
    assert_shared(ranks.run(2, on_and_off, chat_model, engine, FSDP_CASES[case]))


@pytest.mark.parametrize("engine", ["fsdp", "fsdp2", "megatron"])
@pytest.mark.parametrize("role", ["critic", "ref"])
def test_a_critic_and_a_reference_policy_agree_with_verl(chat_model, engine, role):
    changes = []
    if role == "ref" and engine != "megatron":
        changes = ["actor_rollout_ref.ref.fsdp_config.model_dtype=fp32"]
    assert_shared(ranks.run(2, on_and_off, chat_model, engine, changes, role))


MEGATRON_CASES = {
    "dp": [],
    "fixed sizes": FIXED,
    "tp": [f"{ACTOR}.megatron.tensor_model_parallel_size=2"],
    "pp": [f"{ACTOR}.megatron.pipeline_model_parallel_size=2"],
    "cp": [f"{ACTOR}.megatron.context_parallel_size=2"],
    "summed": [f"+{ACTOR}.megatron.override_transformer_config.calculate_per_token_loss=True"],
}


@pytest.mark.parametrize("case", MEGATRON_CASES)
def test_a_megatron_actor_gets_verls_gradient(chat_model, case):
    assert_shared(ranks.run(2, on_and_off, chat_model, "megatron", MEGATRON_CASES[case]))


def test_a_megatron_critic_under_sequence_parallelism(chat_model):
    changes = ["critic.megatron.tensor_model_parallel_size=2"]
    assert_shared(ranks.run(2, on_and_off, chat_model, "megatron", changes, "critic"))


@pytest.mark.parametrize("engine", ["fsdp2", "megatron"])
def test_a_mixture_of_experts_gets_verls_gradient(chat_models, engine):
    changes = [f"{ACTOR}.megatron.expert_model_parallel_size=2"] if engine == "megatron" else []
    assert_shared(ranks.run(2, on_and_off, chat_models("qwen3_moe"), engine, changes))


@pytest.mark.parametrize("case", ["fused", "plain"])
def test_text_on_qwen3_5s_multimodal_checkpoint_gets_verls_gradient(chat_models, case):
    if version("verl") == "0.9.1":
        pytest.skip("its own Qwen3.5 layer reads `layer_type`, which transformers 5.18 lacks")
    assert_shared(ranks.run(2, on_and_off, chat_models("qwen3_5"), "fsdp2", FSDP_CASES[case]))


def with_megatrons_fused_head(folder):
    """verl's own pass needs a GPU then, so both runs of the engine are rlpack's."""
    with mock.patch.object(ours, "disable", ours.enable):
        return on_and_off(folder, "megatron", [f"{MODEL}.use_fused_kernels=True"])


def test_megatrons_fused_kernels_change_nothing(chat_model):
    (fused,) = ranks.run(1, with_megatrons_fused_head, chat_model)
    (plain,) = ranks.run(1, on_and_off, chat_model, "megatron", [])
    fused.off = plain.off
    fused.gradients[0] = plain.gradients[0]
    assert_shared([fused])


def test_bf16_is_as_close_as_verls_own_rounding(chat_model):
    changes = [f"{ACTOR}.fsdp_config.mixed_precision.param_dtype=bf16"]
    for result in ranks.run(2, on_and_off, chat_model, "fsdp", changes):
        assert_same(result, tolerance=0.1)
        assert result.on.metrics["rlpack/fell_back"] == 0


def test_each_sample_may_have_a_temperature_of_its_own(chat_model):
    changes = [f"{MODEL}.use_fused_kernels=False"]
    options = {"temperatures": True}
    assert_shared(ranks.run(1, on_and_off, chat_model, "fsdp2", changes, "actor", options))


def test_an_interleaved_pipeline_gets_verls_gradient_and_micro_batches(chat_models):
    changes = [
        f"{ACTOR}.megatron.pipeline_model_parallel_size=2",
        f"{ACTOR}.megatron.virtual_pipeline_model_parallel_size=2",
        f"{ACTOR}.policy_loss.loss_mode=geo_mean",
        f"{ACTOR}.ppo_max_token_len_per_gpu={3 * BUDGET}",
    ]
    assert_shared(ranks.run(2, on_and_off, chat_models(num_hidden_layers=4), "megatron", changes))


def test_a_rank_whose_samples_are_all_skipped_keeps_in_step(chat_model):
    results = ranks.run(2, on_and_off, chat_model, "fsdp", [], "actor", None, (True, False))
    assert_shared(results)
    assert results[0].log.count("actor/ppo_kl") == 1


@pytest.mark.parametrize(
    "changes",
    [[f"{ACTOR}.use_kl_loss=True", f"{ACTOR}.kl_loss_coef=0.5"], [f"{ACTOR}.entropy_coeff=0.5"]],
    ids=["kl", "entropy"],
)
def test_nothing_is_skipped_where_every_sample_has_a_gradient(chat_model, changes):
    options = {"calculate_entropy": "entropy" in changes[0]}
    results = ranks.run(1, on_and_off, chat_model, "fsdp2", changes, "actor", options)
    assert_shared(results)
    assert "skips" not in results[0].log


@pytest.mark.parametrize("engine", ["fsdp2", "megatron"])
@pytest.mark.parametrize(
    "setting", ["policy_loss.loss_mode=geo_mean", "loss_agg_mode=seq-mean-token-sum-norm"]
)
def test_a_loss_that_depends_on_its_micro_batch_gets_verls(chat_model, engine, setting):
    changes = [f"{ACTOR}.{setting}", f"{ACTOR}.ppo_max_token_len_per_gpu={3 * BUDGET}"]
    results = ranks.run(2, on_and_off, chat_model, engine, changes)
    assert_shared(results)
    assert results[0].log.count("one more forward pass") == 1


@pytest.mark.parametrize(
    ("engine", "changes", "options", "named"),
    [
        (
            "fsdp",
            [f"{MODEL}.use_fused_kernels=False"],
            {"calculate_sum_pi_squared": True},
            "sum_pi",
        ),
        ("megatron", [], {"calculate_sum_pi_squared": True}, "sum_pi"),
        ("megatron", [f"{MODEL}.use_remove_padding=False"], {}, "use_remove_padding"),
    ],
)
def test_what_is_not_covered_stays_with_verl_and_says_so_once(
    chat_model, engine, changes, options, named
):
    for result in ranks.run(2, on_and_off, chat_model, engine, changes, "actor", options):
        assert_same(result)
        (line,) = (line for line in result.log.splitlines() if "every token by itself" in line)
        assert named in line
        assert result.on.metrics["rlpack/rows"] == result.on.metrics["rlpack/tokens"]


def test_a_head_that_scales_its_logits_gets_verls_gradient(chat_models):
    folder = chat_models("granite", logits_scaling=4.0)
    assert_shared(ranks.run(1, on_and_off, folder, "fsdp2", [f"{MODEL}.use_fused_kernels=False"]))


def test_a_model_that_rlpack_refuses_stays_with_verl(chat_models):
    folder = chat_models(rope_parameters=dict(rope_type="dynamic", rope_theta=1e4, factor=2.0))
    (result,) = ranks.run(1, on_and_off, folder, "fsdp2", [f"{MODEL}.use_fused_kernels=False"])
    assert_same(result)
    assert result.log.count("depends on the longest sample") == 1


def test_one_setting_turns_it_on_and_nothing_else_does(chat_model):
    code = f"""
import rlpack.integrations.verl
from verl.workers.config import HFModelConfig
from verl.workers.engine import FSDPEngine
stock = FSDPEngine.forward_backward_batch
assert not hasattr(stock, "__wrapped__")
HFModelConfig(path={str(chat_model)!r}, external_lib="rlpack.integrations.verl.on")
assert FSDPEngine.forward_backward_batch.__wrapped__ is stock
rlpack.integrations.verl.disable()
assert FSDPEngine.forward_backward_batch is stock
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0 and "rlpack: on" in result.stderr, result.stderr


def test_another_version_of_verl_is_refused():
    with (
        mock.patch.object(ours.switch, "version", lambda _: "0.8.0"),
        pytest.raises(VersionError, match=r"0\.8\.0"),
    ):
        ours.enable()
