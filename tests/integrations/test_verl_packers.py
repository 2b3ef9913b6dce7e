"""The eight packing functions, against the release of verl whose signatures they have."""

import inspect
import random
from importlib.metadata import version
from unittest import mock

import pytest
import torch

from rlpack import Actor, Parallel
from rlpack.actor.parallel import join
from rlpack.integrations import verl as ours
from tests import ranks
from tests import reference as ref

pytestmark = pytest.mark.frameworks


@pytest.fixture(autouse=True)
def that_release():
    if version("verl") != ours.switch.PACKERS_VERSION:
        pytest.skip("later releases have other packers")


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


@pytest.fixture
def on():
    ours.enable()
    yield
    ours.disable()


def test_verls_bshd_forward_runs_with_fp8_padding(folders, on):
    from verl.models.mcore import model_forward

    assert model_forward.preprocess_thd_engine is ours.preprocess_thd_engine
    model = Actor.from_pretrained(folders(), fp8="blockwise").model
    ids, mask, _ = ref.batch([[*range(40), *tail] for tail in ref.random_tree(2)])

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
