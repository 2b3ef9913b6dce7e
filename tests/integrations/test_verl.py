"""Against the real verl wheel, in the environment that `make frameworks` builds."""

import inspect
import random
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

from rlpack import Actor, Cost, Parallel
from rlpack.actor.parallel import join
from rlpack.integrations import verl as ours
from tests import ranks
from tests import reference as ref

pytestmark = pytest.mark.frameworks


def same(actual, expected):
    if isinstance(expected, tuple):
        return len(actual) == len(expected) and all(map(same, actual, expected))
    if not torch.is_tensor(expected):
        fields = hasattr(expected, "qkv_format") and vars(expected)
        return (
            all(same(getattr(actual, k), v) for k, v in fields.items())
            if fields
            else actual == expected
        )
    if expected.is_nested:
        padded = (x.to_padded_tensor(0) for x in (actual, expected))
        return same(actual.offsets(), expected.offsets()) and same(*padded)
    return actual.dtype == expected.dtype and torch.equal(actual, expected)


def differential(parallel):
    """Returns how many calls were compared."""
    from verl.models.mcore import util

    join(parallel)
    calls = 0

    def both(name, *args, **kwargs):
        nonlocal calls
        calls += 1
        actual, expected = (getattr(module, name)(*args, **kwargs) for module in (ours, util))
        assert same(actual, expected), (seed, name, kwargs)
        return expected

    class Params:  # of a megatron-core that knows contiguous CP
        def __init__(self, **fields):
            vars(self).update(fields)

    group = util.mpu.get_context_parallel_group()
    with (
        mock.patch("megatron.core.packed_seq_params.PackedSeqParams", Params),
        mock.patch.multiple(
            util, PackedSeqParams=Params, _PACKED_SEQ_PARAMS_HAS_CP_PARTITION_MODE=True
        ),
        mock.patch.object(
            util.mpu,
            "get_dynamic_data_context_parallel_groups",
            lambda group_size: group,
            create=True,
        ),
        mock.patch.object(util, "logger"),
    ):
        for seed in range(60):
            rng, _ = random.Random(seed), torch.manual_seed(seed)
            shape, fp8, roll = (
                (rng.randint(1, 5), rng.randint(2, 40)),
                rng.random() < 0.5,
                rng.random() < 0.5,
            )
            x = rng.choice([torch.randint(1, 99, shape), torch.rand(*shape, 3)])
            mask = (torch.rand(shape) < torch.rand(shape[0], 1)).index_fill(
                1, torch.tensor([1]), True
            )
            jagged = torch.nested.as_nested_tensor(
                [r[m] for r, m in zip(x, mask, strict=True)], layout=torch.jagged
            )

            out, params = both("preprocess_packed_seqs", x, mask, use_fp8_padding=fp8)
            both("postprocess_packed_seqs", out, params, mask, *shape)
            if parallel.cp == 1:
                out, new_mask, _ = both(
                    "preprocess_bshd", x, mask, mask.cumsum(1), sequence_parallel=fp8
                )
                both("postprocess_bshd", out, new_mask, mask, shape[1])
            cp = dict(
                cp_layout=rng.choice(["zigzag", "contiguous"]),
                local_cp_size=rng.choice([None, parallel.cp]),
            )
            sizes = dict(
                min_local_rows=rng.choice([None, 64]), pad_to_length_bucket=rng.choice([None, 48])
            )
            out, params, _ = both("preprocess_thd_engine", jagged, True, roll, fp8, **cp, **sizes)
            both("postprocess_thd_engine", out, params, jagged, shape[0], **cp)
            out, new_mask, _ = both(
                "preprocess_bshd_engine", jagged, True, roll, fp8, rng.choice([None, 50])
            )
            both("postprocess_bshd_engine", out, new_mask)
    return calls


@pytest.mark.parametrize(("tp", "cp"), [(1, 1), (2, 1), (1, 2), (2, 2)])
def test_the_eight_functions_equal_verls(tp, cp):
    assert min(ranks.run(tp * cp, differential, Parallel(tp=tp, cp=cp))) >= 360


def test_the_eight_functions_have_verls_signatures():
    from verl.models.mcore import util

    for name in ours.switch.PACKERS:
        mine, theirs = (
            [(p.name, p.default) for p in inspect.signature(getattr(m, name)).parameters.values()]
            for m in (ours, util)
        )
        assert mine == theirs + [("use_fp8_padding", False)] * (name == "preprocess_bshd")


def rollouts():
    samples = [[*range(40), *tail, 7] for tail in ref.random_tree(2)]
    ids, mask, response = ref.batch(samples)
    return ids, mask, response * (mask.cumsum(1) > 30), ref.advantages(ids)


class ValueLayer(torch.nn.Linear):
    """Behaves like the critic's head in verl, which cannot be imported without Megatron-Bridge."""

    def __init__(self, sequence_parallel):
        super().__init__(64, 1, bias=False)
        self.weight.sequence_parallel = sequence_parallel

    def forward(self, hidden, **_):
        values = super().forward(hidden)
        return gather_from_sequence_parallel_region(
            values, False
        ) if self.weight.sequence_parallel else values, None


def on_and_off(folder, parallel):
    from benchmarks import verl_engine

    actor, batch, results = Actor.from_pretrained(folder, parallel=parallel), rollouts(), {}
    model, rows = actor.model, []
    model.config.calculate_per_token_loss = False
    model.decoder.layers[0].register_forward_hook(
        lambda _, __, out: rows.append(out[0].shape[:2].numel())
    )
    wanted = batch[2].roll(-1, 1)[batch[1] > 0]
    for name in "thd", "bshd", "critic":
        if name == "critic" and model.post_process:
            torch.manual_seed(0)
            model.output_layer = ValueLayer(model.config.sequence_parallel)
        for switch in ours.disable, ours.enable:
            switch(), actor.zero_grad(), rows.clear()
            engine = verl_engine.engine(
                model, "bshd" if name == "bshd" else "thd", critic=name == "critic"
            )
            if parallel.pp > 1:  # only the last stage has outputs
                engine.forward_backward_batch = lambda *a, e=engine: (
                    {"model_output": {}} | type(e).forward_backward_batch(e, *a)
                )
            out = verl_engine.run(engine, *batch, max_tokens=400 // parallel.cp, temperature=0.8)
            for p in actor.parameters():
                dist.all_reduce(p.grad, group=model.pg_collection.cp)
                if getattr(p, "sequence_parallel", False):
                    dist.all_reduce(p.grad, group=model.pg_collection.tp)
            outputs = [out[key].values() * wanted for key in sorted(out)]
            results.setdefault(name, []).append(
                (outputs + [p.grad.clone() for p in actor.parameters()], sum(rows))
            )
    return results


@pytest.mark.parametrize("axes", [{}, {"tp": 2}, {"cp": 2}, {"pp": 2}], ids=str)
def test_verls_engine_gives_the_same_results_from_fewer_rows(folders, axes):
    for results in ranks.run(
        2 if axes else 1, on_and_off, folders(vocab_size=128), Parallel(**axes)
    ):
        for name, ((off, verl_rows), (on, rows)) in results.items():
            assert len(on) == len(off) and max(map(ref.relative, on, off)) < 1e-5, name
            assert name == "bshd" or rows < 0.7 * verl_rows


@pytest.fixture
def on():
    ours.enable()
    ours.choice.say.cache_clear()
    yield
    ours.disable()


def test_what_is_not_covered_stays_with_verl_and_is_planned_unshared(folders, on, caplog):
    from benchmarks import verl_engine

    model, rows = Actor.from_pretrained(folders()).model, []
    model.decoder.register_forward_hook(lambda _, __, out: rows.append(len(out)))
    out = verl_engine.run(
        verl_engine.engine(model), *rollouts(), max_tokens=300, calculate_sum_pi_squared=True
    )
    assert "sum_pi_squared" in out and max(rows) <= 300 and sum(rows) == rollouts()[1].sum()
    assert caplog.text.count("verl's forward is in use") == 1


def test_a_batch_that_would_not_gain_is_planned_and_run_unshared(folders, on, caplog):
    from benchmarks import verl_engine

    model = Actor.from_pretrained(folders()).model
    rows = []
    model.decoder.register_forward_hook(lambda _, __, out: rows.append(len(out)))
    with mock.patch.object(Cost, "from_config", return_value=Cost(gather=100.0)):
        verl_engine.run(verl_engine.engine(model), *rollouts(), max_tokens=300)
    assert max(rows) <= 300 and sum(rows) == rollouts()[1].sum()
    assert "too short to pay" in caplog.text


def test_verls_bshd_forward_runs_with_fp8_padding(folders, on):
    from verl.models.mcore import model_forward

    model, (ids, mask, *_) = Actor.from_pretrained(folders(), fp8="blockwise").model, rollouts()

    def forward():
        return model_forward.model_forward_gen()(
            model, ids, mask.bool(), mask.cumsum(1), {}, data_format="bshd"
        )

    with pytest.raises(ValueError, match="multiple of 128 tokens"):
        forward()
    model.config.fp8 = "e4m3"
    with mock.patch(
        "megatron.core.transformer.transformer_block.get_fp8_context", mock.MagicMock()
    ):  # it needs TE
        logits = forward()
    expected = Actor.from_pretrained(folders()).log_probs(ids, mask).log_probs
    actual = logits.log_softmax(-1).roll(1, 1).gather(2, ids[..., None])[..., 0] * (expected != 0)
    assert ref.relative(actual, expected.detach()) < 0.05


def test_one_setting_turns_it_on_and_nothing_else_does(folders):
    code = f"""
import rlpack.integrations.verl as ours
from verl.models.mcore import model_forward
from verl.workers.config import HFModelConfig
assert model_forward.preprocess_thd_engine is not ours.preprocess_thd_engine
path = {str(folders())!r}
HFModelConfig(path=path, load_tokenizer=False, external_lib="rlpack.integrations.verl.on")
assert model_forward.preprocess_thd_engine is ours.preprocess_thd_engine
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0 and "rlpack: on" in result.stderr, result.stderr


def test_another_version_of_verl_is_refused():
    with (
        mock.patch.object(ours.switch, "version", lambda _: "0.10.0"),
        pytest.raises(RuntimeError, match=r"0\.10\.0"),
    ):
        ours.enable()
