"""Episodes: what a rollout makes, the planner deals, and a loss is computed on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpack.packing.arrays import Ints, boundaries, ranges


@dataclass(frozen=True, eq=False, kw_only=True)
class Episodes:
    """B episodes that lie end to end, N tokens in all, with no padding."""

    tokens: np.ndarray
    """int32 [N]."""
    lengths: Ints
    """[B]."""
    trained: Tensor
    """bool [N]: the tokens that the policy chose. Only they have a loss."""
    groups: Ints
    """[B]: episodes that answer the same prompt have the same number."""
    rewards: Tensor
    """[B]."""
    fields: Mapping[str, Tensor] = field(default_factory=dict)
    """[N] each, by name: advantages, log-probs, values. They are 0 where not `trained`."""

    @classmethod
    def of_responses(
        cls,
        prompts: Sequence[np.ndarray],
        responses: Sequence[np.ndarray],
        groups: Ints,
        rewards: Tensor,
    ) -> "Episodes":
        """Episodes of one turn: each is a prompt, then a response that is trained on."""
        parts = [part for pair in zip(prompts, responses, strict=True) for part in pair]
        sizes = np.array([len(part) for part in parts], np.int64)
        is_response = np.tile([False, True], len(prompts))
        return cls(
            tokens=np.concatenate(parts).astype(np.int32),
            lengths=sizes.reshape(-1, 2).sum(1),
            trained=torch.from_numpy(is_response.repeat(sizes)),
            groups=groups,
            rewards=rewards,
        )

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def nbytes(self) -> int:
        """What it takes to send them."""
        arrays: list[Any] = [self.tokens, self.lengths, self.trained, self.groups, self.rewards]
        return sum(array.nbytes for array in [*arrays, *self.fields.values()])

    def token_numbers(self, episodes: Ints) -> Ints:
        """The places among the N tokens of these episodes' tokens."""
        return ranges(boundaries(self.lengths)[episodes], self.lengths[episodes])

    def select(self, episodes: Ints) -> "Episodes":
        """Some of the episodes, in the given order."""
        tokens = self.token_numbers(episodes)
        return Episodes(
            tokens=self.tokens[tokens],
            lengths=self.lengths[episodes],
            trained=self.trained[tokens],
            groups=self.groups[episodes],
            rewards=self.rewards[episodes],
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

    @cached_property
    def mask(self) -> Tensor:
        """[B, R], for R the most trained tokens of an episode: True where `padded` has one."""
        trained_so_far = boundaries(self.trained.long().numpy())
        counts = np.diff(trained_so_far[boundaries(self.lengths)])
        return torch.from_numpy(np.arange(counts.max(initial=0)) < counts[:, None])

    def padded(self, name: str) -> Tensor:
        """[B, R]: a field's values on each episode's trained tokens, then zeros."""
        values = self.fields[name][self.trained]
        return values.new_zeros(self.mask.shape).masked_scatter_(self.mask, values)

    def unpadded(self, values: Tensor) -> Tensor:
        """A field, from [B, R] in the form of `padded`, or from [B, 1]."""
        return self.scatter(values.expand(self.mask.shape)[self.mask])
