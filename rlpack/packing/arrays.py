"""Host-side index arithmetic that the packing modules share."""

import numpy as np
import numpy.typing as npt
import torch

Ints = npt.NDArray[np.int64]
Bools = npt.NDArray[np.bool_]


def boundaries(sizes: Ints) -> Ints:
    """[2, 3] -> [0, 2, 5]."""
    out = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=out[1:])
    return out


def ranges(starts: Ints, sizes: Ints) -> Ints:
    """The ranges [start, start + size), one after another."""
    ends = sizes.cumsum()
    out = (starts + sizes - ends).repeat(sizes)
    out += np.arange(len(out))
    return out


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy to `device` without waiting for its stream."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def download_mask(mask: torch.Tensor, name: str) -> Bools:
    """A 0/1 tensor of any dtype, as booleans on the host."""
    mask = mask.detach().cpu()
    values = (mask.float() if mask.is_floating_point() and mask.itemsize < 4 else mask).numpy()
    on: Bools = values.astype(bool, copy=False)
    if on is not values and (wrong := values != on).any():
        raise ValueError(f"{name} must hold only 0 and 1, but it holds {values[wrong][0]}")
    return on


def check_positive(**values: object) -> None:
    """Refuse, by name, anything but a positive integer."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
            raise ValueError(f"{name} must be a positive integer, got {value!r}")


class Gather:
    """Row i of the result is `x[index[i]]`, or the fill where the index is -1. Differentiable."""

    def __init__(self, index: Ints, device: torch.device) -> None:
        holes = (index < 0).nonzero()[0]
        self.index = upload(np.maximum(index, 0) if len(holes) else index, device)
        self.holes = upload(holes, device) if len(holes) else None

    def __call__(self, x: torch.Tensor, fill: float = 0) -> torch.Tensor:
        if x.shape[0] == 0:
            x = torch.cat([x, x.new_zeros(1, *x.shape[1:])])
        out = x.index_select(0, self.index.to(x.device))
        if self.holes is not None:
            out.index_put_((self.holes.to(x.device),), x.new_full((), fill))
        return out
