"""What a model does to its logits after the head, found by giving it logits that are known."""

from typing import NamedTuple

import torch
from torch import Tensor

# Powers of two, so that multiplying or dividing by them rounds nothing.
TINY = 2.0**-16
HUGE = 2.0**24
LARGEST_CAP = 2.0**12
OTHER_LOGITS = (-200.0, 200.0)
TOLERANCE = 1e-5


class LogitChange(NamedTuple):
    """A logit x becomes cap * tanh(scale * x / cap), or without a cap, scale * x."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def between(cls, given: Tensor, returned: Tensor) -> "LogitChange | None":
        """The change that turned a `marker` into `returned`. None if it is of another kind."""
        if given.shape != returned.shape:
            return None
        # No cap bends a tiny logit, and any cap is all that is left of a huge one.
        tiny, huge = returned[0, :2, 0].tolist()
        change = cls(tiny / TINY, huge if huge < LARGEST_CAP else None)
        if not (change.scale > 0 and huge > 0):
            return None
        expected = change.scale * given.to(returned.device)
        if change.cap is not None:
            expected = change.cap * (expected / change.cap).tanh()
        return change if torch.allclose(returned.float(), expected, TOLERANCE, atol=0) else None


def marker(rows: int, vocab_size: int, device: torch.device) -> Tensor:
    """[1, rows, vocab_size] logits in fp32, of all sizes and both signs."""
    by_row = torch.linspace(*OTHER_LOGITS, rows, device=device, dtype=torch.float32)
    by_row.round_()  # a head's own wrapper may cast them to bf16
    by_row[0] = TINY
    by_row[1] = HUGE
    logits = by_row[None, :, None].repeat(1, 1, vocab_size)
    logits[..., 1::2] *= -1
    return logits
