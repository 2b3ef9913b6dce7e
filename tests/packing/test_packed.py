import itertools
import math
import random
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from rlpack import Spec, assert_round_trip, preprocess_bshd, preprocess_thd
from rlpack.errors import InputError
from rlpack.packing.cost import ALWAYS_SHARE
from tests import ranks, reference

NONE = Spec(recipe="none")
CP2 = Spec(recipe="none", cp=2)
PREPROCESS = {"thd": preprocess_thd, "bshd": preprocess_bshd}
# What the rows of a matrix product, and of a sequence-parallel shard, must divide by.
MULTIPLES = {
    "none": (1, 1),
    "delayed": (16, 8),
    "tensorwise": (16, 8),
    "blockwise": (16, 128),
    "mxfp8": (32, 32),
    "nvfp4": (128, 128),
}
X = -100  # the label of a row that predicts nothing


def jagged(*samples):
    tensors = [torch.as_tensor(sample, dtype=torch.long) for sample in samples]
    return torch.nested.nested_tensor(tensors, layout=torch.jagged)


def test_bshd_width_depends_on_the_row_count():
    spec = Spec(tp=2, sequence_parallel=True)
    for rows, width in (3, 256), (4, 128):
        packed = preprocess_bshd(torch.ones(rows, 100, dtype=torch.long), None, spec)
        extra = packed.pack(torch.ones(rows, 100))
        fields = packed.input_ids, packed.labels, packed.position_ids, packed.padding_mask, extra
        assert {field.shape for field in fields} == {(rows, width)}


def test_bshd_width_splits_over_cp_and_sp():
    spec = Spec(recipe="none", tp=4, cp=2, sequence_parallel=True)
    assert preprocess_bshd(jagged(range(9)), None, spec).input_ids.shape == (1, 16 // 2)


def test_tensorwise_pads_only_the_total():
    spec = Spec(recipe="tensorwise", tp=2, sequence_parallel=True)
    assert preprocess_thd(jagged(range(4088)), None, spec).cu_seqlens.tolist() == [0, 4088, 4096]


def test_a_sample_shorter_than_its_chunks():
    first, second = (preprocess_thd(jagged([7, 8]), None, CP2, rank) for rank in (0, 1))
    assert first.input_ids.tolist() == [[7, 0]]
    assert second.input_ids.tolist() == [[8, 0]]


def test_labels_are_shifted_before_the_cp_cut():
    packed = preprocess_thd(jagged(range(1, 9)), None, CP2)
    assert packed.input_ids.tolist() == [[1, 2, 7, 8]]
    assert packed.labels.tolist() == [[2, 3, 8, X]]


def test_labels_stay_inside_their_sample():
    packed = preprocess_thd(jagged([10, 11, 12], [20, 21]), None, NONE)
    assert packed.labels.tolist() == [[11, 12, X, 21, X]]


def test_positions_under_cp():
    first, second = (preprocess_thd(jagged(range(7)), None, CP2, rank) for rank in (0, 1))
    assert first.position_ids.tolist() == [[0, 1, 6, 0]]
    assert second.position_ids.tolist() == [[2, 3, 4, 5]]
    assert first.padding_mask.tolist() == [[False, False, False, True]]


def test_an_integer_mask_is_not_an_index():
    ids = torch.tensor([[11, 12, 13, 14]])
    assert torch.equal(preprocess_thd(ids, torch.ones_like(ids), NONE).input_ids, ids)


@pytest.mark.parametrize("layout", ["thd", "bshd"])
def test_empty_samples(layout):
    for batch in jagged(range(4), [], range(4)), jagged([]), torch.zeros(0, 5, dtype=torch.long):
        assert_round_trip(batch, layout=layout)
    dummy = PREPROCESS[layout](jagged([]))
    assert dummy.cu_seqlens.tolist() == [0, 128]
    assert (dummy.labels == X).all()
    assert dummy.padding_mask.all()


def test_multi_axis_positions_are_packed_along_their_tokens():
    packed = preprocess_thd(jagged(range(5), range(5)), None, NONE)
    positions = torch.arange(40).view(2, 4, 5)  # [samples, axes, tokens]
    joined = torch.cat(list(positions), 1)
    expected = joined.T[None]
    offsets = torch.tensor([0, 5, 10])
    ragged_last = torch.nested.nested_tensor_from_jagged(joined, offsets, jagged_dim=2)
    assert torch.equal(packed.pack(ragged_last), expected)
    assert torch.equal(packed.pack(positions, dim=2), expected)

    # The token axis is never guessed from a size that happens to match.
    ragged_in_axes = torch.nested.nested_tensor(list(positions), layout=torch.jagged)
    for unmarked in positions, ragged_in_axes:
        with pytest.raises(ValueError, match="but the batch"):
            packed.pack(unmarked)


def test_routes_keep_their_trailing_dimensions():
    routes = torch.arange(48 * 8, dtype=torch.int16).view(1, 48, 8)
    packed = preprocess_thd(torch.arange(48)[None], None, CP2, 1)
    assert torch.equal(packed.pack(routes), routes[:, packed.input_ids[0]])


def naive(samples, spec, layout, rank, fill):
    """Pack with lists, and a search for the least size that meets the libraries' rules."""
    product_multiple, shard_multiple = MULTIPLES[spec.recipe]
    cp = spec.cp
    chunks = 2 * cp if cp > 1 else 1
    shards = spec.tp if spec.sequence_parallel else 1

    def total_fits(total):
        multiples = (chunks, cp * product_multiple, cp * shards * shard_multiple)
        return total > 0 and all(total % multiple == 0 for multiple in multiples)

    def width_fits(width):
        splits_evenly = width % chunks == 0 and width % (cp * shards) == 0
        return splits_evenly and total_fits(width * len(samples))

    def own_chunks(slot):
        size = len(slot) // chunks
        mirror = chunks - 1 - rank
        return slot[rank * size : (rank + 1) * size] + slot[mirror * size : (mirror + 1) * size]

    if layout == "thd":
        slots = [sample + [fill] * (-len(sample) % chunks) for sample in samples]
        used = sum(map(len, slots))
        total = next(filter(total_fits, itertools.count(used)))
        slots.append([fill] * (total - used))
    else:
        longest = max(map(len, samples))
        width = next(filter(width_fits, itertools.count(longest)))
        slots = [sample + [fill] * (width - len(sample)) for sample in samples]
    if cp > 1:
        slots = [own_chunks(slot) for slot in slots]
    return [list(itertools.chain(*slots))] if layout == "thd" else slots


@pytest.mark.parametrize("seed", range(60))
def test_random_batches_match_a_naive_packer(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layout = rng.choice(["thd", "bshd"])
    spec = Spec(
        recipe=rng.choice(list(MULTIPLES)),
        tp=rng.choice([1, 2, 3]),
        cp=rng.choice([1, 2, 3]),
        sequence_parallel=seed % 2 == 0,
    )
    count = rng.randint(1, 6)
    width = rng.randint(1, 50)
    # Neither `ids` nor `x` is contiguous, the mask has holes, and padding holds NaN.
    ids = torch.randint(1, 99, (width, count)).T
    real = torch.rand(count, width) < torch.rand(count, 1) * 1.3
    mask = real.to(
        rng.choice([torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64])
    )
    x = torch.randn(count, width, 6)
    x[~real] = math.nan
    x = x[..., ::2].requires_grad_()

    samples = [row[keep].tolist() for row, keep in zip(ids, real, strict=True)]
    labels = [[*sample[1:], X] if sample else [] for sample in samples]
    positions = [list(range(len(sample))) for sample in samples]
    shards = [PREPROCESS[layout](ids, mask, spec, rank) for rank in range(spec.cp)]
    for rank, packed in enumerate(shards):
        assert packed.input_ids.tolist() == naive(samples, spec, layout, rank, 0)
        assert packed.labels.tolist() == naive(labels, spec, layout, rank, X)
        assert packed.position_ids.tolist() == naive(positions, spec, layout, rank, 0)
        from_jagged = packed.pack(jagged(*samples), fill=-1)
        assert from_jagged.tolist() == naive(samples, spec, layout, rank, -1)
        assert torch.equal(packed.padding_mask, packed.input_ids == 0)
        assert packed.cu_seqlens.dtype == torch.int32
        assert (packed.cu_seqlens.diff() > 0).all()
        assert packed.cu_seqlens[-1] == packed.input_ids.numel() * spec.cp

    back = shards[0].unpack([packed.pack(x) for packed in shards])
    back.sum().backward()
    assert torch.equal(back, x.nan_to_num(0))
    assert torch.equal(x.grad, real[..., None].expand_as(x).float())
    assert_round_trip(jagged(*samples), None, spec, layout=layout)


def test_jagged_views_and_gradients():
    values = torch.arange(20.0).view(2, 10)
    starts = torch.tensor([2, 1])
    lengths = torch.tensor([3, 4])
    with_gaps = torch.nested.narrow(values, 1, starts, lengths, layout=torch.jagged)
    assert preprocess_thd(with_gaps, None, NONE).input_ids.tolist() == [[2, 3, 4, 11, 12, 13, 14]]

    packed = preprocess_thd(jagged([1, 2], [3]))
    leaf = torch.ones(3, requires_grad=True)
    x = torch.nested.nested_tensor_from_jagged(leaf, torch.tensor([0, 2, 3]))
    back = packed.unpack(packed.pack(x))
    (back.values() * torch.arange(3)).sum().backward()
    assert leaf.grad.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.bfloat16, torch.complex64, torch.float8_e4m3fn, torch.int8]
)
def test_any_dtype_round_trips(dtype):
    assert_round_trip(torch.rand(2, 3).mul(4).to(dtype), torch.tensor([[0, 1, 1], [1, 0, 1]]))


def test_extra_multiples_and_buckets():
    batch = jagged(range(5), range(17))
    multiples = Spec(recipe="none", sequence_multiple=16, total_multiple=64)
    assert preprocess_thd(batch, None, multiples).cu_seqlens.tolist() == [0, 16, 48, 64]
    total_buckets = Spec(buckets=(1000, 200))
    assert preprocess_thd(batch, None, total_buckets).input_ids.shape == (1, 256)
    width_buckets = Spec(recipe="none", buckets=(8, 32))
    assert preprocess_bshd(batch, None, width_buckets).input_ids.shape == (2, 32)


def test_packed_seq_params_hold_one_boundary_tensor():
    params = preprocess_thd(jagged(range(3), range(2))).packed_seq_params()
    for other in params.cu_seqlens_kv, params.cu_seqlens_q_padded, params.cu_seqlens_kv_padded:
        assert other is params.cu_seqlens_q
    assert params.cu_seqlens_q.tolist() == [0, 3, 5, 128]
    assert params.max_seqlen_q == 123
    assert params.qkv_format == "thd"


@pytest.mark.parametrize("seed", range(20))
def test_a_prefix_tree_stores_each_node_once(seed):
    samples = reference.random_tree(seed, vocab=3 + seed, step=4)
    ids, mask, _ = reference.batch(samples)
    spec = Spec(cp=1 + seed % 3)
    shards = [
        preprocess_thd(ids, mask, spec, rank, share_prefix=ALWAYS_SHARE) for rank in range(spec.cp)
    ]
    prefixes = {tuple(sample[: end + 1]) for sample in samples for end in range(len(sample))}
    assert sum(int((~packed.padding_mask).sum()) for packed in shards) == len(prefixes)
    assert sum(int(packed.multiplicity.sum()) for packed in shards) == mask.sum()

    unpacked_ids = shards[0].unpack([packed.input_ids for packed in shards])
    assert torch.equal(unpacked_ids, ids * mask)
    unpacked_positions = shards[0].unpack([packed.position_ids for packed in shards])
    assert torch.equal(unpacked_positions, (mask.cumsum(1) - 1) * mask)


def test_sharing_only_where_it_pays_and_never_for_a_stock_model():
    short_prefix = jagged([1, 2, *range(500)], [1, 2, *range(9, 500)])
    assert not preprocess_thd(short_prefix, share_prefix=True).shared

    long_prefix = jagged([*range(100), 1], [*range(100), 2])
    packed = preprocess_thd(long_prefix, share_prefix=True)
    with pytest.raises(InputError, match="actor_forward"):
        packed.packed_seq_params()
    with pytest.raises(InputError, match="actor_forward"):
        _ = packed.labels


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
        (lambda: preprocess_thd(IDS, None, CP2).unpack(torch.ones(1, 4)), "each rank"),
        (lambda: preprocess_thd(IDS, None, Spec(total_multiple=2**31)), "past the limit"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_round_trip_assertion_catches_a_faulty_packer():
    def correct(x, mask):
        return x * mask

    def leaks_padding(x, mask):
        return x

    def swaps_samples(x, mask):
        return (x * mask).flip(0)

    mask = torch.tensor([[1, 1, 0], [1, 1, 0]])
    assert_round_trip(IDS, mask, round_trip=correct)
    for faulty in leaks_padding, swaps_samples:
        with pytest.raises(AssertionError, match="changed the batch"):
            assert_round_trip(IDS, mask, round_trip=faulty)


def unpack_over_a_group():
    x = torch.arange(14.0).view(2, 7).requires_grad_()
    packed = preprocess_thd(x.long(), None, CP2, dist.get_rank())
    back = packed.unpack(packed.pack(x), group=dist.group.WORLD)
    back.sum().backward()
    return torch.equal(back, x), x.grad


def test_unpack_over_a_process_group():
    (first_matches, first_grad), (second_matches, second_grad) = ranks.run(2, unpack_over_a_group)
    assert first_matches
    assert second_matches
    assert (first_grad + second_grad == 1).all()


def test_packing_loads_only_torch_and_numpy():
    code = """
import sys, torch, rlpack
ids = torch.ones(2, 300, dtype=torch.long)
rlpack.assert_round_trip(ids)
rlpack.plan(rlpack.prefix_tree(ids))
rlpack.token_log_probs
assert not {"megatron", "transformers", "ray", "hydra", "triton"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_that_is_not_jagged_is_refused():
    strided = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    with pytest.raises(InputError, match=r"layout=torch\.jagged"):
        preprocess_thd(strided)
