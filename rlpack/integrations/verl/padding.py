"""verl's padded sizes. They exceed the minimum, and the rest of verl depends on them exactly."""

from math import lcm

from rlpack.packing.arrays import Ints, boundaries
from rlpack.packing.spec import Spec, round_up


def _unit(tp: int, cp: int, zigzag: bool = True) -> int:
    return tp * cp * (2 if cp > 1 and zigzag else 1)


def thd_bounds(
    lengths: Ints,
    tp: int,
    cp: int,
    fp8: bool = False,
    zigzag: bool = True,
    min_local_rows: int | None = None,
    bucket: int | None = None,
) -> Ints:
    """Slot boundaries. Empty samples keep an empty slot, and the tail joins the last one."""
    unit = _unit(tp, cp, zigzag)
    bounds = boundaries(Spec(sequence_multiple=lcm(unit, 16 if fp8 else 1)).slots(lengths))
    multiple = 128 * unit if fp8 else 1
    total = max(round_up(int(bounds[-1]), multiple), cp * (min_local_rows or 0))
    if bucket is not None:
        if bucket <= 0:
            raise ValueError("pad_to_length_bucket must be a positive integer")
        total = round_up(total, lcm(bucket, cp, multiple))
    if total % _unit(1, cp, zigzag):
        raise ValueError(
            f"{total} rows cannot be cut into {2 * cp} chunks: make the bucket and the minimum rows even"
        )
    bounds[-1] = total
    return bounds


def bshd_width(longest: int, count: int, tp: int, cp: int, fp8: bool = False) -> int:
    spec = Spec(
        recipe="blockwise" if fp8 else "none",
        tp=tp,
        cp=cp,
        sequence_parallel=True,
        sequence_multiple=_unit(tp, cp),
    )
    return spec.width(int(longest), count) if longest else 0
