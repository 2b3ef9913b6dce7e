import math

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from rlpack import ChunkTable, Spec, preprocess_thd, token_log_probs
from rlpack.errors import InputError
from rlpack.ops.attention import attention
from rlpack.ops.head import Head
from rlpack.ops.layers import Rope, recompute_cheap_outputs, rms_norm, swiglu
from rlpack.ops.runs import Runs
from tests import ranks
from tests.reference import relative


def of_logits(logits, dtype=torch.float32, **options):
    """The scores of label 0 under these logits, and a weight whose gradient is theirs."""
    hidden = torch.ones(1, 1, dtype=dtype)
    weight = torch.tensor(logits, dtype=dtype)[:, None].requires_grad_()
    return token_log_probs(hidden, weight, torch.tensor([0]), **options), weight


@pytest.mark.parametrize(
    ("temperature", "expected"), [(1.0, [-0.1269, 0.3653]), (0.5, [-0.0181, 0.0901])]
)
def test_known_values_with_one_joint_backward(temperature, expected):
    out, weight = of_logits([2.0, 0.0], temperature=temperature)
    (out.log_probs + out.entropy).backward()
    assert [x.item() for x in out] == pytest.approx(expected, abs=1e-4)
    p = 1 / (1 + math.exp(-2 / temperature))
    slope = ((1 - p) - p * (1 - p) * 2 / temperature) / temperature
    assert weight.grad[:, 0].tolist() == pytest.approx([slope, -slope], abs=1e-6)


def test_arithmetic_after_the_product_is_fp32():
    out, _ = of_logits([0.0, 10.0, 6.5], torch.bfloat16)
    assert out.log_probs.dtype == torch.float32
    assert out.log_probs.item() == pytest.approx(-10.03, abs=1e-3)


def test_padded_vocabulary_is_left_out():
    out, weight = of_logits([0.0, 0.0, math.nan], vocab_size=2)
    (out.log_probs + out.entropy).backward()
    assert out.entropy.item() == pytest.approx(math.log(2))
    assert weight.grad[:, 0].tolist() == [0.5, -0.5, 0]


def problem(seed, rows=37, vocab=53):
    """Random arguments for `full_logits`. The weight has three rows of padding."""
    torch.manual_seed(seed)
    hidden = torch.randn(rows, 16).requires_grad_()
    weight = torch.randn(vocab + 3, 16).requires_grad_()
    labels = torch.randint(vocab, (rows,))
    temperature = torch.rand(rows) + 0.5
    upstream = torch.randn(2, rows)
    return hidden, weight, labels, temperature, upstream


def full_logits(hidden, weight, labels, temperature, upstream, vocab=53):
    """The reference, in fp64: [2, rows] scores, and the gradients of `hidden` and `weight`."""
    logits = hidden.double() @ weight[:vocab].double().T / temperature[:, None]
    every = logits.log_softmax(-1)
    log_probs = every.gather(1, labels.clamp(0)[:, None])[:, 0]
    entropy = -(every.exp() * every).sum(1)
    scores = torch.stack([log_probs, entropy]) * (labels >= 0)
    d_hidden, d_weight = torch.autograd.grad((scores * upstream).sum(), [hidden, weight])
    return scores.detach().float(), d_hidden, d_weight


@pytest.mark.parametrize("chunk", [1, 8, 1000])
def test_matches_full_logits_whatever_the_chunk(chunk):
    hidden, weight, labels, temperature, upstream = problem(chunk)
    labels[::5] = -100
    out = token_log_probs(hidden, weight, labels, temperature, 53, chunks=ChunkTable([1], [chunk]))
    scores = torch.stack(out)
    gradients = torch.autograd.grad(scores, [hidden, weight], upstream)
    expected = full_logits(hidden, weight, labels, temperature, upstream)
    for ours, theirs in zip((scores, *gradients), expected, strict=True):
        assert relative(ours, theirs) < 1e-5


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-2)])
def test_a_fused_loss_has_the_same_gradients_from_three_products(dtype, tolerance):
    hidden, weight, labels, temperature, upstream = problem(0)
    head = Head(vocab_size=53, chunks=ChunkTable([1], [8]))

    def half_loss(log_probs, entropy, rows):
        return (torch.stack([log_probs, entropy]) * upstream[:, rows]).sum() / 2

    def addmm_flops(_total, left, right, **_):
        return 2 * left[0] * left[1] * right[1]

    in_place = {torch.ops.aten.addmm_: addmm_flops}  # torch counts only the other addmm
    with FlopCounterMode(display=False, custom_mapping=in_place) as flops:
        loss, scores = head.fused_loss(
            hidden.to(dtype), weight.to(dtype), labels, temperature, half_loss
        )
        (2 * loss).backward()

    one_product = 2 * 37 * 53 * 16
    assert flops.get_total_flops() == 3 * one_product
    expected = full_logits(hidden, weight, labels, temperature, upstream)
    for ours, theirs in zip((scores, hidden.grad, weight.grad), expected, strict=True):
        assert relative(ours, theirs) < tolerance


def test_ignoring_every_row_gives_zero_gradients():
    hidden, weight, labels, *_ = problem(0)
    out = token_log_probs(hidden, weight, torch.full_like(labels, -100))
    (out.log_probs + out.entropy).sum().backward()
    assert not hidden.grad.any()
    assert not weight.grad.any()


def split_vocabulary():
    """On one of two ranks: the gradient of four equal logits, and results by vocabulary size."""
    group = dist.group.WORLD
    out, weight = of_logits([0.0, 0.0], group=group)
    out.log_probs.backward()
    results = {"equal logits": weight.grad[:, 0].tolist()}
    for vocab in 53, 20:  # at 20 the second rank holds only padding
        hidden, weight, labels, temperature, upstream = problem(0)
        part = weight.chunk(2)[dist.get_rank()]
        out = token_log_probs(hidden, part, labels % vocab, temperature, vocab, group=group)
        scores = torch.stack(out)
        gradients = torch.autograd.grad(scores, [hidden, weight], upstream)
        results[vocab] = (scores.detach(), *gradients)
    return results


def test_a_vocabulary_split_over_two_ranks():
    first, second = ranks.run(2, split_vocabulary)
    assert first["equal logits"] == [0.75, -0.25]
    assert second["equal logits"] == [-0.25, -0.25]
    for vocab in 53, 20:
        hidden, weight, labels, temperature, upstream = problem(0)
        expected = full_logits(hidden, weight, labels % vocab, temperature, upstream, vocab)
        scores, _, first_d_weight = first[vocab]
        _, d_hidden, second_d_weight = second[vocab]
        actual = (scores, d_hidden, first_d_weight + second_d_weight)
        for ours, theirs in zip(actual, expected, strict=True):
            assert relative(ours, theirs) < 1e-5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": torch.tensor([0, 4])}, "label 4 is outside"),
        ({"labels": torch.tensor([0])}, "must have shapes"),
        ({"temperature": 0.0}, "temperature must be positive"),
        ({"temperature": torch.ones(3)}, "temperature has shape"),
        ({"vocab_size": 5}, "vocab_size is 5"),
    ],
)
def test_bad_input_is_named(changes, message):
    good = {"hidden": torch.ones(2, 3), "weight": torch.ones(4, 3), "labels": torch.tensor([0, 1])}
    with pytest.raises(ValueError, match=message):
        token_log_probs(**(good | changes))


def test_a_batch_gets_the_chunk_of_the_first_boundary_that_holds_it():
    table = ChunkTable(
        boundaries=[64, 128, 1536, 1736, 2048, 3072, 4096],
        chunks=[64, 128, 512, 1024, 1536, 2048, 4096],
    )
    expected = {0: 64, 64: 64, 65: 128, 1025: 512, 1536: 512, 4097: 4096}
    assert {tokens: table(tokens) for tokens in expected} == expected


@pytest.mark.parametrize(
    ("boundaries", "chunks", "message"),
    [([2, 1], [1, 2], "sorted"), ([1, 2], [2, 1], "sorted"), ([1], [1, 2], "equal length")],
)
def test_a_bad_chunk_table_is_refused(boundaries, chunks, message):
    with pytest.raises(InputError, match=message):
        ChunkTable(boundaries, chunks)


ROWS = 8
WIDTH = 16


def through_head(x, weight):
    return torch.stack(token_log_probs(x, x * weight, torch.arange(ROWS)))


def through_attention(x, weight):
    packed = preprocess_thd(torch.arange(ROWS)[None], None, Spec(recipe="none"))
    heads = (x * weight).view(ROWS, 2, -1)
    return attention(heads, heads, heads, Runs.of(packed.index))


def through_rope(x, weight):
    rope = Rope(torch.rand(WIDTH // 2))
    return rope((x * weight)[:, None], *rope.angles(torch.arange(ROWS), x.dtype))


def through_norm(x, weight):
    return rms_norm(x, weight, 1e-6)


def through_swiglu(x, weight):
    return swiglu(x * weight)


def through_a_recomputed_output(x, weight):
    def kernel_that_autocast_changes(y):
        return y @ y.T

    with recompute_cheap_outputs():
        return swiglu(x, kernel_that_autocast_changes) * weight[:ROWS]


@pytest.mark.parametrize(
    "function", [through_head, through_attention, through_rope, through_norm, through_swiglu]
)
def test_an_autocast_around_the_backward_pass_changes_no_gradient(function):
    torch.manual_seed(0)
    inputs = [torch.randn(ROWS, WIDTH, requires_grad=True), torch.randn(WIDTH, requires_grad=True)]
    out = function(*inputs)
    upstream = torch.randn_like(out)
    expected = torch.autograd.grad(out, inputs, upstream, retain_graph=True)
    with torch.autocast("cpu"):
        actual = torch.autograd.grad(out, inputs, upstream)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_an_output_is_computed_again_in_the_precision_of_the_forward_pass():
    torch.manual_seed(0)
    x = torch.randn(ROWS, WIDTH, requires_grad=True)
    weight = torch.randn(WIDTH, requires_grad=True)
    total = through_a_recomputed_output(x, weight).sum()
    expected = torch.autograd.grad(total, weight, retain_graph=True)
    with torch.autocast("cpu"):
        actual = torch.autograd.grad(total, weight)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
