import itertools
import math
import random
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import rlpack
from rlpack import Spec, assert_round_trip, preprocess_bshd, preprocess_thd
from rlpack.packing.cost import ALWAYS_SHARE
from tests import ranks, reference

NONE, CP2 = Spec(recipe="none"), Spec(recipe="none", cp=2)
MULTIPLES = dict(
    none=(1, 1), delayed=(16, 8), tensorwise=(16, 8), blockwise=(16, 128), mxfp8=(32, 32)
)
MULTIPLES["nvfp4"] = (128, 128)
X = -100


def jagged(*samples):
    return torch.nested.nested_tensor(
        [torch.as_tensor(s, dtype=torch.long) for s in samples], layout=torch.jagged
    )


def test_bshd_width_depends_on_the_row_count():
    spec = Spec(tp=2, sequence_parallel=True)
    for rows, width in (3, 256), (4, 128):
        packed = preprocess_bshd(torch.ones(rows, 100, dtype=torch.long), None, spec)
        fields = packed.input_ids, packed.labels, packed.position_ids, packed.padding_mask
        assert {x.shape for x in (*fields, packed.pack(torch.rand(rows, 100)))} == {(rows, width)}


def test_bshd_width_splits_over_cp_and_sp():
    spec = Spec(recipe="none", tp=4, cp=2, sequence_parallel=True)
    assert preprocess_bshd(jagged(range(9)), None, spec).input_ids.shape == (1, 16 // 2)


def test_tensorwise_total():
    spec = Spec(recipe="tensorwise", tp=2, sequence_parallel=True)
    assert preprocess_thd(jagged(range(4088)), None, spec).cu_seqlens.tolist() == [0, 4088, 4096]


def test_a_sample_shorter_than_its_chunks():
    assert [preprocess_thd(jagged([7, 8]), None, CP2, r).input_ids.tolist() for r in (0, 1)] == [
        [[7, 0]],
        [[8, 0]],
    ]


def test_labels_are_shifted_before_the_cp_cut():
    packed = preprocess_thd(jagged(range(1, 9)), None, CP2)
    assert (packed.input_ids.tolist(), packed.labels.tolist()) == ([[1, 2, 7, 8]], [[2, 3, 8, X]])


def test_labels_stay_inside_their_sample():
    assert preprocess_thd(jagged([10, 11, 12], [20, 21]), None, NONE).labels.tolist() == [
        [11, 12, X, 21, X]
    ]


def test_positions_under_cp():
    first, second = (preprocess_thd(jagged(range(7)), None, CP2, r) for r in (0, 1))
    assert (first.position_ids.tolist(), second.position_ids.tolist()) == (
        [[0, 1, 6, 0]],
        [[2, 3, 4, 5]],
    )
    assert first.padding_mask.tolist() == [[False, False, False, True]]


def test_an_integer_mask_is_not_an_index():
    ids = torch.tensor([[11, 12, 13, 14]])
    assert torch.equal(preprocess_thd(ids, torch.ones_like(ids), NONE).input_ids, ids)


@pytest.mark.parametrize("layout", ["thd", "bshd"])
def test_empty_samples(layout):
    for batch in jagged(range(4), [], range(4)), jagged([]), torch.zeros(0, 5, dtype=torch.long):
        assert_round_trip(batch, layout=layout)
    dummy = getattr(rlpack, f"preprocess_{layout}")(jagged([]))
    assert (
        dummy.cu_seqlens.tolist() == [0, 128]
        and (dummy.labels == X).all()
        and dummy.padding_mask.all()
    )


def test_multi_axis_positions_are_packed_along_their_tokens():
    packed, axes = (
        preprocess_thd(jagged(range(5), range(5)), None, NONE),
        torch.arange(40).view(2, 4, 5),
    )
    expected = torch.cat(list(axes), 1).T[None]
    ragged_last = torch.nested.nested_tensor_from_jagged(
        expected[0].T, torch.tensor([0, 5, 10]), jagged_dim=2
    )
    assert torch.equal(packed.pack(ragged_last), expected) and torch.equal(
        packed.pack(axes, dim=2), expected
    )
    for guessed in axes, torch.nested.nested_tensor(list(axes), layout=torch.jagged):
        with pytest.raises(ValueError, match="but the batch"):
            packed.pack(guessed)


def test_routes_keep_their_trailing_dimensions():
    routes = torch.arange(48 * 8, dtype=torch.int16).view(1, 48, 8)
    packed = preprocess_thd(torch.arange(48)[None], None, CP2, 1)
    assert torch.equal(packed.pack(routes), routes[:, packed.input_ids[0]])


def naive(samples, spec, layout, rank, fill):
    """Lists, and a search for the least size that meets the libraries' rules."""
    (g, r), cp = MULTIPLES[spec.recipe], spec.cp
    z, s = 2 * cp if cp > 1 else 1, spec.tp if spec.sequence_parallel else 1

    def fits(total):
        return total > 0 and total % z == 0 and total % (cp * g) == 0 and total % (cp * s * r) == 0

    if layout == "thd":
        slots = [x + [fill] * (-len(x) % z) for x in samples]
        used = sum(map(len, slots))
        slots.append([fill] * (next(t for t in itertools.count(used) if fits(t)) - used))
    else:
        widths = itertools.count(max(map(len, samples)))
        width = next(
            w for w in widths if fits(w * len(samples)) and w % z == 0 and w % (cp * s) == 0
        )
        slots = [x + [fill] * (width - len(x)) for x in samples]
    if cp > 1:
        slots = [
            [x[k * len(x) // z + i] for k in (rank, z - 1 - rank) for i in range(len(x) // z)]
            for x in slots
        ]
    return [list(itertools.chain(*slots))] if layout == "thd" else slots


@pytest.mark.parametrize("seed", range(60))
def test_random_batches_match_a_naive_packer(seed):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    layout, recipe = rng.choice(["thd", "bshd"]), rng.choice(list(MULTIPLES))
    spec = Spec(
        recipe=recipe,
        tp=rng.choice([1, 2, 3]),
        cp=rng.choice([1, 2, 3]),
        sequence_parallel=seed % 2 == 0,
    )
    shape = rng.randint(1, 6), rng.randint(1, 50)
    ids, on = torch.randint(1, 99, shape[::-1]).T, torch.rand(shape) < torch.rand(shape[0], 1) * 1.3
    mask = on.to(rng.choice([torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64]))
    samples = [row[keep].tolist() for row, keep in zip(ids, on, strict=True)]
    x = torch.randn(*shape, 6)[..., ::2].masked_fill(~on[..., None], math.nan).requires_grad_()

    shards = [
        getattr(rlpack, f"preprocess_{layout}")(ids, mask, spec, rank) for rank in range(spec.cp)
    ]
    for rank, packed in enumerate(shards):
        assert packed.input_ids.tolist() == naive(samples, spec, layout, rank, 0)
        assert packed.labels.tolist() == naive(
            [[*s[1:], X][: len(s)] for s in samples], spec, layout, rank, X
        )
        assert packed.position_ids.tolist() == naive(
            [[*range(len(s))] for s in samples], spec, layout, rank, 0
        )
        assert packed.pack(jagged(*samples), fill=-1).tolist() == naive(
            samples, spec, layout, rank, -1
        )
        assert torch.equal(packed.padding_mask, packed.input_ids == 0)
        assert packed.cu_seqlens.dtype == torch.int32 and (packed.cu_seqlens.diff() > 0).all()
        assert packed.cu_seqlens[-1] == packed.input_ids.numel() * spec.cp
    back = shards[0].unpack([packed.pack(x) for packed in shards])
    back.sum().backward()
    assert torch.equal(back, x.nan_to_num(0)) and torch.equal(
        x.grad, on[..., None].expand_as(x).float()
    )
    assert_round_trip(jagged(*samples), None, spec, layout=layout)


def test_jagged_views_and_gradients():
    values = torch.arange(20.0).view(2, 10)
    with_gaps = torch.nested.narrow(
        values, 1, torch.tensor([2, 1]), torch.tensor([3, 4]), layout=torch.jagged
    )
    assert preprocess_thd(with_gaps, None, NONE).input_ids.tolist() == [[2, 3, 4, 11, 12, 13, 14]]
    packed, leaf = preprocess_thd(jagged([1, 2], [3])), torch.ones(3, requires_grad=True)
    x = torch.nested.nested_tensor_from_jagged(leaf, torch.tensor([0, 2, 3]))
    (packed.unpack(packed.pack(x)).values() * torch.arange(3)).sum().backward()
    assert leaf.grad.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.bfloat16, torch.complex64, torch.float8_e4m3fn, torch.int8]
)
def test_any_dtype_round_trips(dtype):
    assert_round_trip(torch.rand(2, 3).mul(4).to(dtype), torch.tensor([[0, 1, 1], [1, 0, 1]]))


def test_extra_multiples_and_buckets():
    batch = jagged(range(5), range(17))
    spec = Spec(recipe="none", sequence_multiple=16, total_multiple=64)
    assert preprocess_thd(batch, None, spec).cu_seqlens.tolist() == [0, 16, 48, 64]
    assert preprocess_thd(batch, None, Spec(buckets=(1000, 200))).input_ids.shape == (1, 256)
    assert preprocess_bshd(batch, None, Spec(recipe="none", buckets=(8, 32))).input_ids.shape == (
        2,
        32,
    )


def test_packed_seq_params_hold_one_boundary_tensor():
    params = preprocess_thd(jagged(range(3), range(2))).packed_seq_params()
    assert (
        params.cu_seqlens_q
        is params.cu_seqlens_kv
        is params.cu_seqlens_q_padded
        is params.cu_seqlens_kv_padded
    )
    assert (params.qkv_format, params.max_seqlen_q, params.cu_seqlens_q.tolist()) == (
        "thd",
        123,
        [0, 3, 5, 128],
    )


@pytest.mark.parametrize("seed", range(20))
def test_a_prefix_tree_stores_each_node_once(seed):
    samples = reference.random_tree(seed, vocab=3 + seed, step=4)
    (ids, mask, _), spec = reference.batch(samples), Spec(cp=1 + seed % 3)
    shards = [preprocess_thd(ids, mask, spec, r, share_prefix=ALWAYS_SHARE) for r in range(spec.cp)]
    nodes = {tuple(s[: n + 1]) for s in samples for n in range(len(s))}
    assert sum(int((~p.padding_mask).sum()) for p in shards) == len(nodes)
    assert sum(int(p.multiplicity.sum()) for p in shards) == mask.sum()
    assert torch.equal(shards[0].unpack([p.input_ids for p in shards]), ids * mask)
    assert torch.equal(
        shards[0].unpack([p.position_ids for p in shards]), (mask.cumsum(1) - 1) * mask
    )


def test_sharing_only_where_it_pays_and_never_for_a_stock_model():
    assert not preprocess_thd(
        jagged([1, 2, *range(500)], [1, 2, *range(9, 500)]), share_prefix=True
    ).shared
    packed = preprocess_thd(jagged([*range(100), 1], [*range(100), 2]), share_prefix=True)
    for stock in packed.packed_seq_params, lambda: packed.labels:
        with pytest.raises(ValueError, match="actor_forward"):
            stock()


IDS = torch.ones(2, 3, dtype=torch.long)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Spec(recipe="fp7"), "unknown recipe 'fp7'"),
        (lambda: Spec(cp=0), "cp must be a positive integer"),
        (lambda: preprocess_thd(IDS[0]), r"input_ids .* \(3,\)"),
        (lambda: preprocess_thd(IDS, IDS.T), r"attention_mask has shape \(3, 2\)"),
        (lambda: preprocess_thd(IDS, IDS * 2), "only 0 and 1, but it holds 2"),
        (lambda: preprocess_thd(IDS, IDS * math.nan), "holds nan"),
        (lambda: preprocess_thd(jagged([1]), IDS), "attention_mask=None"),
        (lambda: preprocess_thd(IDS, cp_rank=1), "cp_rank is 1"),
        (lambda: preprocess_thd(IDS).pack(IDS.T), r"has shape \(3, 2\)"),
        (lambda: preprocess_thd(IDS).unpack(IDS), "cannot unpack"),
        (lambda: (p := preprocess_thd(IDS, None, CP2)).unpack(p.input_ids), "each rank"),
        (lambda: preprocess_thd(IDS, None, Spec(total_multiple=2**31)), "past the limit"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_round_trip_assertion_catches_a_faulty_packer():
    mask = torch.tensor([[1, 1, 0], [1, 1, 0]])
    assert_round_trip(IDS, mask, round_trip=lambda x, m: x * m)
    for faulty in (lambda x, m: x), (lambda x, m: (x * m).flip(0)):
        with pytest.raises(AssertionError, match="changed the batch"):
            assert_round_trip(IDS, mask, round_trip=faulty)


def unpack_over_a_group():
    x = torch.arange(14.0).view(2, 7).requires_grad_()
    packed = preprocess_thd(x.long(), None, CP2, dist.get_rank())
    back = packed.unpack(packed.pack(x), group=dist.group.WORLD)
    back.sum().backward()
    return torch.equal(back, x), x.grad


def test_unpack_over_a_process_group():
    (same, first), (also, second) = ranks.run(2, unpack_over_a_group)
    assert same and also and (first + second == 1).all()


def test_packing_loads_only_torch_and_numpy():
    code = """
import sys, torch, rlpack
ids = torch.ones(2, 300, dtype=torch.long)
rlpack.assert_round_trip(ids); rlpack.plan(rlpack.prefix_tree(ids)); rlpack.token_log_probs
assert not {"megatron", "transformers", "ray", "hydra", "triton"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
