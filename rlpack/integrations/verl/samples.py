"""Read one of verl's batches: jagged samples, with fields that cover only their responses."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpack.errors import InputError
from rlpack.packing.arrays import Bools, Ints, ranges
from rlpack.packing.batch import Batch
from rlpack.packing.ragged import Ragged
from rlpack.packing.request import Request
from rlpack.packing.schedule import Packing

LEAST_TEMPERATURE = 1e-8  # verl's own floor


@dataclass(frozen=True, eq=False)
class Samples:
    """The N tokens of B samples, on the host."""

    data: Any
    """verl's `TensorDict`."""
    ragged: Ragged
    ids: Ints
    wanted: Bools
    """[N]: the tokens to predict."""

    @classmethod
    def of(cls, data: Any) -> "Samples":
        """All tokens under the loss mask are wanted."""
        ragged = Ragged.of(data["input_ids"], None)
        ids = ragged.ids(data["input_ids"]).astype(np.int64, copy=False)
        wanted = ragged.predicted(None)
        wanted &= where_set(ragged, data["loss_mask"], data.get("attention_mask", None))
        return cls(data, ragged, ids, wanted)

    @property
    def has_wanted(self) -> Bools:
        """[B]."""
        return self._any(self.wanted)

    def with_advantage(self) -> "Samples":
        """The same, with nothing wanted of a sample whose advantages are all 0."""
        attention_mask = self.data.get("attention_mask", None)
        advantages = where_set(self.ragged, self.data["advantages"], attention_mask)
        is_kept = self._any(advantages & self.wanted)
        return replace(self, wanted=self.wanted & is_kept.repeat(self.ragged.lengths))

    def batch(self, packing: Packing) -> Batch:
        return Batch(self.ids, self.ragged.lengths, packing)

    def request(self) -> Request:
        given = self.data.get_non_tensor("temperature", 1.0)
        if not isinstance(given, Tensor):
            return Request(self.wanted, max(given, LEAST_TEMPERATURE))
        lengths = torch.from_numpy(self.ragged.lengths)
        return Request(self.wanted, temperature_of(given.cpu().repeat_interleave(lengths)))

    def _any(self, flags: Bools) -> Bools:
        before = np.append(0, flags.cumsum())
        return np.diff(before[self.ragged.starts]) > 0


def where_set(ragged: Ragged, field: Tensor, attention_mask: Tensor | None) -> Bools:
    """[N]: where a field that covers the end of each sample is not 0.

    Args:
        ragged: The samples.
        field: Jagged, or padded like the last columns of `attention_mask`.
        attention_mask: Without it, a padded field counts as set everywhere.

    Raises:
        InputError: The field is longer than its samples.
    """
    if field.is_nested:
        ends = Ragged.of(field, None)
    elif attention_mask is not None:
        ends = Ragged.of(field, attention_mask[:, -field.shape[1] :])
    else:
        return np.ones(ragged.starts[-1], bool)
    if len(ends.lengths) != len(ragged.lengths) or (ends.lengths > ragged.lengths).any():
        raise InputError(
            f"the responses have lengths {ends.lengths}, but input_ids has {ragged.lengths}"
        )
    flags = np.zeros(ragged.starts[-1], bool)
    places = ranges(ragged.starts[1:] - ends.lengths, ends.lengths)
    flags[places] = ends.tokens(field).bool().cpu().numpy()
    return flags


def temperature_of(each_token: Tensor) -> float | Tensor:
    """One number if it can be, since only then do samples share their predictions."""
    each_token = each_token.float().clamp(min=LEAST_TEMPERATURE)
    return float(each_token[0]) if (each_token == each_token[0]).all() else each_token
