"""Host-side index arithmetic that the packing modules share."""

import numpy as np
import numpy.typing as npt
import torch

from rlpack.errors import InputError

Ints = npt.NDArray[np.int64]
Bools = npt.NDArray[np.bool_]
Floats = npt.NDArray[np.float64]


def boundaries(sizes: Ints) -> Ints:
    """The edges of consecutive ranges of these sizes: [2, 3] -> [0, 2, 5]."""
    edges = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=edges[1:])
    return edges


def ranges(starts: Ints, sizes: Ints) -> Ints:
    """The ranges [start, start + size), one after another: [7, 1], [2, 3] -> [7, 8, 1, 2, 3]."""
    # Within a range, a value is its own place in the result plus a constant.
    places_before = sizes.cumsum() - sizes
    values = (starts - places_before).repeat(sizes)
    values += np.arange(len(values))
    return values


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy to `device` without waiting for its stream. On a CPU the memory is shared instead."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def download_mask(mask: torch.Tensor, name: str) -> Bools:
    """Read a 0/1 tensor of any dtype as booleans on the host, which may share its memory.

    Raises:
        InputError: It holds another value. The message calls it `name`.
    """
    mask = mask.detach().cpu()
    if mask.is_floating_point() and mask.itemsize < torch.float32.itemsize:
        mask = mask.float()  # numpy has neither bf16 nor fp8
    values = mask.numpy()
    if values.dtype == bool:
        return values
    is_set = values.astype(bool)
    wrong = values != is_set
    if wrong.any():
        raise InputError(f"{name} must hold only 0 and 1, but it holds {values[wrong][0]}")
    return is_set


def check_positive(**values: object) -> None:
    """Raise an InputError that names the first value that is not a positive integer."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
            raise InputError(f"{name} must be a positive integer, got {value!r}")


class Gather:
    """Row i of the result is `x[index[i]]`, or the fill where the index is -1. Differentiable."""

    def __init__(self, index: Ints, device: torch.device) -> None:
        (holes,) = (index < 0).nonzero()
        self.holes: torch.Tensor | None = None
        if len(holes) > 0:
            # A hole reads row 0, and is then overwritten.
            index = np.maximum(index, 0)
            self.holes = upload(holes, device)
        self.index = upload(index, device)

    def __call__(self, x: torch.Tensor, fill: float = 0) -> torch.Tensor:
        if x.shape[0] == 0:  # the holes need a row 0 to read
            x = torch.cat([x, x.new_zeros(1, *x.shape[1:])])
        out = x.index_select(0, self.index.to(x.device))
        if self.holes is not None:
            out.index_put_((self.holes.to(x.device),), x.new_full((), fill))
        return out
