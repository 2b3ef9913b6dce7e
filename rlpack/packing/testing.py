"""A round-trip assertion for users' own tests, and for their own packers."""

from collections.abc import Callable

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

    `round_trip(x, attention_mask)` runs your own packer in place of rlpack's. It is called on `x`
    and on a tensor of distinct values, in which a moved token or leaked padding cannot hide.
    """
    check_layout(layout)
    ragged = Ragged.of(x, attention_mask)

    def ours(values: Tensor, mask: Tensor | None) -> Tensor:
        preprocess = preprocess_thd if layout == "thd" else preprocess_bshd
        ranks = [preprocess(values, mask, spec, rank) for rank in range(spec.cp)]
        return ranks[0].unpack([packed.input_ids for packed in ranks])

    real = ragged.tokens(x)
    shape = real.shape if x.is_nested else x.shape
    distinct = torch.arange(1, shape.numel() + 1, device=x.device).view(shape)
    for values in (x, ragged.restore(distinct) if x.is_nested else distinct):
        expected = ragged.restore(ragged.tokens(values))
        actual = (round_trip or ours)(values, attention_mask)
        if x.is_nested:
            if not actual.is_nested or not torch.equal(
                *(torch.tensor(Ragged.of(t, None).lengths) for t in (actual, x))
            ):
                raise AssertionError(
                    f"the round trip did not return jagged samples of lengths {ragged.lengths}"
                )
            actual, expected = ragged.tokens(actual), ragged.tokens(expected)
        torch.testing.assert_close(
            actual,
            expected,
            rtol=0,
            atol=0,
            equal_nan=True,
            msg=lambda why: f"the round trip changed the batch: {why}",
        )
