"""Episodes: what a rollout makes, the planner deals, and a loss is computed on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpack.packing.arrays import Ints, boundaries, ranges


@dataclass(frozen=True, eq=False, kw_only=True)
class Episodes:
    """B samples that lie end to end, N tokens in all, with no padding.

    They make up E episodes. An episode is one sample, unless its chat template rewrites history.
    """

    tokens: np.ndarray
    """int32 [N]."""
    lengths: Ints
    """[B]."""
    trained: Tensor
    """bool [N]: the tokens that the policy chose. Only they have a loss."""
    owners: Ints
    """[B]: each sample's episode. The samples of one episode are neighbours."""
    groups: Ints
    """[B]: episodes that answer the same prompt have the same number."""
    fields: Mapping[str, Tensor] = field(default_factory=dict)
    """[N] each, by name: advantages, log-probs, values. They are 0 where not `trained`."""

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def nbytes(self) -> int:
        """What it takes to send them."""
        arrays: list[Any] = [self.tokens, self.lengths, self.trained, self.owners, self.groups]
        return sum(array.nbytes for array in [*arrays, *self.fields.values()])

    def token_numbers(self, samples: Ints) -> Ints:
        """The places among the N tokens of these samples' tokens."""
        return ranges(boundaries(self.lengths)[samples], self.lengths[samples])

    def select(self, samples: Ints) -> "Episodes":
        """Some of the samples, in the given order."""
        tokens = self.token_numbers(samples)
        return Episodes(
            tokens=self.tokens[tokens],
            lengths=self.lengths[samples],
            trained=self.trained[tokens],
            groups=self.groups[samples],
            owners=self.owners[samples],
            fields={name: values[tokens] for name, values in self.fields.items()},
        )

    def with_fields(self, **fields: Tensor) -> "Episodes":
        """The same episodes with more fields."""
        return replace(self, fields={**self.fields, **fields})

    def only_fields(self, names: Iterable[str]) -> "Episodes":
        """The same episodes with just these fields."""
        return replace(self, fields={name: self.fields[name] for name in names})

    def scatter(self, values: Tensor) -> Tensor:
        """A field, from a value for each trained token."""
        spread = values.new_zeros(len(self.tokens))
        spread[self.trained] = values
        return spread

    def samples_where(self, is_chosen: Tensor) -> Ints:
        """The samples of the episodes under a mask [E]."""
        return np.flatnonzero(is_chosen.numpy().repeat(np.diff(self._first_samples)))

    @cached_property
    def _first_samples(self) -> Ints:
        """[E + 1]: each episode's first sample, then B."""
        return np.flatnonzero(np.diff(self.owners, prepend=-1, append=-1))

    @cached_property
    def mask(self) -> Tensor:
        """[E, R], for R the most trained tokens of an episode: True where `padded` has one."""
        trained_so_far = boundaries(self.trained.long().numpy())
        first_tokens = boundaries(self.lengths)[self._first_samples]
        counts = np.diff(trained_so_far[first_tokens])
        return torch.from_numpy(np.arange(counts.max(initial=0)) < counts[:, None])

    def padded(self, name: str) -> Tensor:
        """[E, R]: a field's values on each episode's trained tokens, then zeros."""
        values = self.fields[name][self.trained]
        return values.new_zeros(self.mask.shape).masked_scatter_(self.mask, values)

    def unpadded(self, values: Tensor) -> Tensor:
        """A field, from [E, R] in the form of `padded`, or from [E, 1]."""
        return self.scatter(values.expand(self.mask.shape)[self.mask])
