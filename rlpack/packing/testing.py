"""A round-trip assertion for users' own tests, and for their own packers."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rlpack.packing.packed import preprocess_bshd, preprocess_thd
from rlpack.packing.ragged import Ragged
from rlpack.packing.spec import Spec, check_layout

RoundTrip = Callable[[Tensor, Tensor | None], Tensor]


def assert_round_trip(
    x: Tensor,
    attention_mask: Tensor | None = None,
    spec: Spec = Spec(),
    *,
    layout: str = "thd",
    round_trip: RoundTrip | None = None,
) -> None:
    """Assert that packing and unpacking returns every real token exactly, and 0 on padding.

    The round trip is made twice: with `x`, and with a tensor of distinct values in which a moved
    token or leaked padding cannot hide.

    Args:
        x: [B, S, ...] of any dtype, or a jagged tensor of B samples.
        attention_mask: [B, S]: 1 on real tokens and 0 on padding. None if all tokens are real, as
            in a jagged tensor.
        spec: The alignment. All of its context-parallel ranks are packed in this process.
        layout: "thd" or "bshd".
        round_trip: Your own packer, to check in place of rlpack's. `round_trip(x, attention_mask)`
            packs, unpacks, and returns the result in the form of `x`.

    Raises:
        AssertionError: The round trip changed the batch.
        InputError: The layout is unknown, or the mask does not fit `x`.
    """
    check_layout(layout)
    ragged = Ragged.of(x, attention_mask)
    if round_trip is None:
        round_trip = partial(_pack_and_unpack, spec=spec, layout=layout)

    for values in (x, _distinct_like(x, ragged)):
        expected = ragged.restore(ragged.tokens(values))
        actual = round_trip(values, attention_mask)
        if x.is_nested:
            _assert_jagged(actual, ragged)
            actual = ragged.tokens(actual)
            expected = ragged.tokens(expected)
        torch.testing.assert_close(
            actual,
            expected,
            rtol=0,
            atol=0,
            equal_nan=True,
            msg=lambda why: f"the round trip changed the batch: {why}",
        )


def _pack_and_unpack(x: Tensor, mask: Tensor | None, *, spec: Spec, layout: str) -> Tensor:
    preprocess = preprocess_thd if layout == "thd" else preprocess_bshd
    ranks = [preprocess(x, mask, spec, cp_rank) for cp_rank in range(spec.cp)]
    return ranks[0].unpack([packed.input_ids for packed in ranks])


def _distinct_like(x: Tensor, ragged: Ragged) -> Tensor:
    """1, 2, 3 and so on in the form of `x`, on its padding too."""
    shape = ragged.tokens(x).shape if x.is_nested else x.shape
    distinct = torch.arange(1, shape.numel() + 1, device=x.device).view(shape)
    return ragged.restore(distinct) if x.is_nested else distinct


def _assert_jagged(actual: Tensor, ragged: Ragged) -> None:
    if actual.is_nested and np.array_equal(Ragged.of(actual, None).lengths, ragged.lengths):
        return
    raise AssertionError(
        f"the round trip did not return jagged samples of lengths {ragged.lengths}"
    )
