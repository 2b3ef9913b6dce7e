import math

import pytest
import torch
import torch.distributed as dist

from rlpack import ChunkTable, token_log_probs
from rlpack.ops.head import Head
from tests import ranks
from tests.reference import relative


def of_logits(logits, dtype=torch.float32, **options):
    weight = torch.tensor(logits, dtype=dtype)[:, None].requires_grad_()
    return token_log_probs(
        torch.ones(1, 1, dtype=dtype), weight, torch.tensor([0]), **options
    ), weight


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
    assert out.log_probs.dtype == torch.float32 and out.log_probs.item() == pytest.approx(
        -10.03, abs=1e-3
    )


def test_padded_vocabulary_is_left_out():
    out, weight = of_logits([0.0, 0.0, math.nan], vocab_size=2)
    (out.log_probs + out.entropy).backward()
    assert out.entropy.item() == pytest.approx(math.log(2)) and weight.grad[:, 0].tolist() == [
        0.5,
        -0.5,
        0,
    ]


def problem(seed, rows=37, vocab=53):
    torch.manual_seed(seed)
    hidden, weight = (
        torch.randn(rows, 16).requires_grad_(),
        torch.randn(vocab + 3, 16).requires_grad_(),
    )
    return (
        hidden,
        weight,
        torch.randint(vocab, (rows,)),
        torch.rand(rows) + 0.5,
        torch.randn(2, rows),
    )


def full_logits(hidden, weight, labels, temperature, upstream, vocab=53):
    every = (hidden.double() @ weight[:vocab].double().T / temperature[:, None]).log_softmax(-1)
    out = torch.stack(
        [every.gather(1, labels.clamp(0)[:, None])[:, 0], -(every.exp() * every).sum(1)]
    ) * (labels >= 0)
    return out.detach().float(), *torch.autograd.grad((out * upstream).sum(), [hidden, weight])


@pytest.mark.parametrize("chunk", [1, 8, 1000])
def test_matches_full_logits_whatever_the_chunk(chunk):
    hidden, weight, labels, temperature, upstream = problem(chunk)
    labels[::5] = -100
    out = torch.stack(
        token_log_probs(hidden, weight, labels, temperature, 53, chunks=ChunkTable([1], [chunk]))
    )
    actual = out, *torch.autograd.grad((out * upstream).sum(), [hidden, weight])
    for a, b in zip(
        actual, full_logits(hidden, weight, labels, temperature, upstream), strict=True
    ):
        assert relative(a, b) < 1e-5


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-2)])
def test_a_fused_loss_has_the_same_gradients_from_three_products(dtype, tolerance):
    from torch.utils.flop_counter import FlopCounterMode

    hidden, weight, labels, temperature, upstream = args = problem(0)
    head = Head(vocab_size=53, chunks=ChunkTable([1], [8]))
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **kw: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as flops:
        loss, out = head.fused_loss(
            hidden.to(dtype),
            weight.to(dtype),
            labels,
            temperature,
            lambda log_probs, entropy, rows: (
                (torch.stack([log_probs, entropy]) * upstream[:, rows]).sum() / 2
            ),
        )
        (2 * loss).backward()
    assert flops.get_total_flops() == 3 * 2 * 37 * 53 * 16
    for a, b in zip((out, hidden.grad, weight.grad), full_logits(*args), strict=True):
        assert relative(a, b) < tolerance


def test_no_rows():
    hidden, weight, labels, *_ = problem(0)
    sum(token_log_probs(hidden, weight, torch.full_like(labels, -100))).sum().backward()
    assert not hidden.grad.any() and not weight.grad.any()


def split_vocabulary():
    out, weight = of_logits([0.0, 0.0], group=dist.group.WORLD)
    out.log_probs.backward()
    results = [weight.grad[:, 0].tolist()]
    for vocab in 53, 20:  # at 20 the second rank holds only padding
        hidden, weight, labels, temperature, upstream = problem(0)
        part = weight.chunk(2)[dist.get_rank()]
        out = torch.stack(
            token_log_probs(
                hidden, part, labels % vocab, temperature, vocab, group=dist.group.WORLD
            )
        )
        results.append(
            (out.detach(), *torch.autograd.grad((out * upstream).sum(), [hidden, weight]))
        )
    return results


def test_a_vocabulary_split_over_two_ranks():
    first, second = ranks.run(2, split_vocabulary)
    assert (first[0], second[0]) == ([0.75, -0.25], [-0.25, -0.25])
    for vocab, a, b in zip((53, 20), first[1:], second[1:], strict=True):
        hidden, weight, labels, *rest = problem(0)
        expected = full_logits(hidden, weight, labels % vocab, *rest, vocab)
        assert max(map(relative, (a[0], b[1], a[2] + b[2]), expected)) < 1e-5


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
    with pytest.raises(ValueError, match=message):
        token_log_probs(
            **dict(hidden=torch.ones(2, 3), weight=torch.ones(4, 3), labels=torch.tensor([0, 1]))
            | changes
        )


def test_chunk_table():
    table = ChunkTable(
        [64, 128, 1536, 1736, 2048, 3072, 4096], [64, 128, 512, 1024, 1536, 2048, 4096]
    )
    assert [table(n) for n in (0, 64, 65, 1025, 1536, 4097)] == [64, 64, 128, 512, 512, 4096]
    for lists, message in (
        (([2, 1], [1, 2]), "sorted"),
        (([1, 2], [2, 1]), "sorted"),
        (([1], [1, 2]), "equal length"),
    ):
        with pytest.raises(ValueError, match=message):
            ChunkTable(*lists)
