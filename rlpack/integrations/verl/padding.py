"""verl's padded sizes. They exceed the minimum, and the rest of verl depends on them exactly."""

from math import lcm

from rlpack.errors import InputError
from rlpack.packing.arrays import Ints, boundaries
from rlpack.packing.spec import Spec, round_up

FP8_SLOT_MULTIPLE = 16
FP8_TOTAL_MULTIPLE = 128


def thd_bounds(
    lengths: Ints,
    tp: int,
    cp: int,
    fp8: bool = False,
    zigzag: bool = True,
    min_local_rows: int | None = None,
    bucket: int | None = None,
) -> Ints:
    """[B + 1] slot boundaries. Empty samples keep an empty slot, and the tail joins the last one.

    Raises:
        InputError: The bucket is not positive, or the total cannot be cut for context parallelism.
    """
    chunks = _cp_chunks(cp, zigzag)
    unit = tp * chunks
    slot_multiple = lcm(unit, FP8_SLOT_MULTIPLE) if fp8 else unit
    bounds = boundaries(Spec(sequence_multiple=slot_multiple).slots(lengths))

    total_multiple = FP8_TOTAL_MULTIPLE * unit if fp8 else 1
    total = round_up(int(bounds[-1]), total_multiple)
    total = max(total, cp * (min_local_rows or 0))
    if bucket is not None:
        if bucket <= 0:
            raise InputError("pad_to_length_bucket must be a positive integer")
        total = round_up(total, lcm(bucket, cp, total_multiple))
    if total % chunks:
        raise InputError(
            f"{total} rows cannot be cut into {chunks} chunks: "
            "make the bucket and the minimum rows even"
        )
    bounds[-1] = total
    return bounds


def bshd_width(longest: int, count: int, tp: int, cp: int, fp8: bool = False) -> int:
    """The padded width of `count` samples."""
    if longest == 0:
        return 0
    spec = Spec(
        recipe="blockwise" if fp8 else "none",
        tp=tp,
        cp=cp,
        sequence_parallel=True,
        sequence_multiple=tp * _cp_chunks(cp, zigzag=True),
    )
    return spec.width(int(longest), count)


def _cp_chunks(cp: int, zigzag: bool) -> int:
    return 2 * cp if zigzag and cp > 1 else cp
