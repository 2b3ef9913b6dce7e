import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rlpack import Cost, Spec, plan, prefix_tree, preprocess_bshd, preprocess_thd
from rlpack.errors import InputError
from rlpack.packing.cost import ALWAYS_SHARE
from rlpack.packing.layer_work import LayerWork
from tests import reference

NONE = Spec(recipe="none")


def checked(
    ids, mask, spec, max_tokens, dp=1, layout="thd", multiple_of=1, share=False, enough=None
):
    """A plan, after packing each of its micro-batches to assert the planner's invariants."""
    samples = prefix_tree(ids, mask, share) if share else mask.sum(1)
    options = {"multiple_of": multiple_of, "cost": Cost(enough=enough)}
    made = plan(samples, spec, max_tokens, dp, layout, **options)
    assert made == plan(samples, spec, max_tokens, dp, layout, **options)

    in_plan_order = [sample for rank in made.ranks for batch in rank for sample in batch]
    assert made.restore(torch.tensor(in_plan_order)).tolist() == list(range(len(ids)))

    count = len(made.ranks[0])
    assert [len(rank) for rank in made.ranks] == [count] * dp
    assert count > 0
    assert count % multiple_of == 0

    for rank, rows in zip(made.ranks, made.rows, strict=True):
        for batch, planned_rows in zip(rank, rows, strict=True):
            if layout == "thd":
                packed = preprocess_thd(ids[batch], mask[batch], spec, share_prefix=share)
            else:
                packed = preprocess_bshd(ids[batch], mask[batch], spec)
            assert packed.input_ids.numel() <= planned_rows // spec.cp <= max_tokens
    return made


def of_lengths(lengths):
    """The ids and the mask of right-padded samples of these lengths."""
    mask = torch.arange(max(lengths, default=0)) < torch.tensor(lengths)[:, None]
    return mask.long(), mask


def test_samples_that_never_pair_up():
    assert len(checked(*of_lengths([7] * 8), NONE, 8).ranks[0]) == 8


@pytest.mark.parametrize("layout", ["thd", "bshd"])
def test_padding_counts_against_the_budget(layout):
    message = r"sample 1 of length 1000 occupies 1024 .* max_tokens=1024 would fit"
    with pytest.raises(InputError, match=message):
        plan([5, 1000], Spec(), 1000, layout=layout)
    assert plan([1000], Spec(), 1024, layout=layout).rows == [[1024]]


def test_ranks_are_levelled_with_a_dummy():
    made = checked(*of_lengths([6] * 5), NONE, 8, dp=2)
    assert sorted(len(batch) for rank in made.ranks for batch in rank) == [0, 1, 1, 1, 1, 1]


def test_an_interleaved_pipeline_rounds_up():
    assert len(checked(*of_lengths([6] * 5), NONE, 8, multiple_of=4).ranks[0]) == 8


def test_bshd_avoids_a_row_count_that_widens_the_batch():
    made = checked(*of_lengths([100] * 7), Spec(tp=2, sequence_parallel=True), 1792, layout="bshd")
    assert sum(made.rows[0]) <= 1024


@pytest.mark.parametrize("seed", range(60))
def test_invariants_on_random_batches(seed):
    rng = random.Random(seed)
    spec = Spec(
        recipe=rng.choice(["none", "tensorwise", "blockwise"]),
        tp=rng.choice([1, 2]),
        cp=rng.choice([1, 2]),
        sequence_parallel=True,
        buckets=rng.choice([(), (96, 200)]),
    )
    ids, mask, _ = reference.batch(reference.random_tree(seed, count=rng.randint(1, 60)))
    least_budget = spec.width(int(mask.sum(1).max()), 1) // spec.cp
    layout, share = rng.choice(
        [("bshd", False), ("thd", False), ("thd", ALWAYS_SHARE), ("thd", Cost())]
    )
    checked(
        ids,
        mask,
        spec,
        max_tokens=least_budget + rng.choice([0, 50, 700]),
        enough=rng.choice([None, 1, 128]),
        dp=rng.randint(1, 5),
        multiple_of=rng.choice([1, 4]),
        layout=layout,
        share=share,
    )


def test_no_samples_give_each_rank_a_dummy():
    assert plan([], dp=2).ranks == [[[]], [[]]]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("count", [64, 1024])
def test_padding_and_balance_on_log_normal_lengths(count, seed):
    lengths = np.random.default_rng(seed).lognormal(8.1, 0.6, count).astype(int).clip(1, 16000)
    made = plan(lengths, Spec(tp=2, cp=2, sequence_parallel=True), 8192, dp=8)
    work = lengths + lengths**2 / 24576  # the default Cost, written out
    rank_work = [sum(work[batch].sum() for batch in rank) for rank in made.ranks]
    assert max(rank_work) <= 1.02 * np.mean(rank_work)
    assert made.padding <= 0.02


def groups(count, system, prompt, response, size):
    """Shuffled ids of `count` groups of `size` samples. The other arguments are token counts."""
    torch.manual_seed(0)
    samples = count * size
    systems = torch.randint(9999, (1, system)).repeat_interleave(samples, 0)
    prompts = torch.randint(9999, (count, prompt)).repeat_interleave(size, 0)
    responses = torch.randint(9999, (samples, response))
    ids = torch.cat([systems, prompts, responses], 1)
    return ids[torch.randperm(samples)]


def test_relatives_stay_together():
    ids = groups(count=16, system=0, prompt=300, response=50, size=4)
    made = checked(ids, torch.ones_like(ids), Spec(), 1024, dp=4, share=Cost())
    assert made.stored == 16 * (300 + 4 * 50)
    assert made.imbalance < 1.01


@pytest.mark.parametrize(("system", "rows"), [(0, [2000] * 4), (500, [8500])])
def test_a_micro_batch_outgrows_the_device_only_to_save_rows(system, rows):
    ids = groups(count=16, system=system, prompt=300, response=50, size=4)
    made = checked(ids, torch.ones_like(ids), NONE, 10000, share=Cost(), enough=2048)
    assert made.rows == [rows]


def test_an_oversize_tree_is_split_between_its_groups():
    ids = groups(count=16, system=200, prompt=100, response=50, size=4)
    made = checked(ids, torch.ones_like(ids), NONE, 1500, dp=2, share=Cost())
    assert made.stored == 4 * 200 + 16 * (100 + 4 * 50)
    assert made.imbalance < 1.01


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lengths": [1, -2]}, "lengths"),
        ({"lengths": [1.5]}, "lengths"),
        ({"dp": 0}, "dp"),
        ({"layout": "x"}, "layout"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        plan(**({"lengths": [1]} | arguments))


@pytest.mark.parametrize(
    "name", ["num_experts", "num_moe_experts", "num_local_experts", "n_routed_experts"]
)
def test_a_token_costs_its_active_experts_whatever_the_config_calls_them(name):
    config = SimpleNamespace(
        hidden_size=64, num_attention_heads=4, intermediate_size=96, num_experts_per_tok=2
    )
    setattr(config, name, 8)
    expected = Cost.of(hidden=64, ffn=2 * 96, heads=4, kv_heads=4, head_dim=16)
    assert Cost.from_config(config) == expected


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3", "gpt_oss"])
def test_a_tokens_work_is_about_that_of_the_weights_that_it_passes(family):
    config = AutoConfig.for_model(family, num_hidden_layers=4, first_k_dense_replace=0)
    with torch.device("meta"):
        layers = AutoModelForCausalLM.from_config(config).model.layers
    passed = 0
    for name, weight in layers.named_parameters():
        is_routed = ".experts." in name
        passed += weight[: config.num_experts_per_tok].numel() if is_routed else weight.numel()
    assert LayerWork.from_config(config).token == pytest.approx(passed / 4, rel=0.03)


def test_only_the_layers_that_see_a_whole_sample_make_a_late_token_dearer():
    def growth(family, **settings):
        """From the 8,000th token to the 16,000th, in units of one layer's pairs."""
        config = AutoConfig.for_model(family, **settings)
        early, late = np.diff(Cost.from_config(config)(np.array([[8000, 8001], [16000, 16001]])))
        pair = (
            2 * config.num_attention_heads * config.head_dim / LayerWork.from_config(config).token
        )
        return (late - early).item() / 8000 / pair

    assert growth("llama") == pytest.approx(1)
    assert growth("gpt_oss") == pytest.approx(1 / 2)
    assert growth("qwen3_5_text") == pytest.approx(1 / 4)
    assert growth("mistral", sliding_window=4096) == pytest.approx(0, abs=1e-6)
