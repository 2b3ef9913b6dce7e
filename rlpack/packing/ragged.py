"""Where a batch's real tokens lie in the caller's tensors: under a mask, jagged, or flat."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpack.packing.arrays import Bools, Ints, boundaries, download_mask, ranges, upload


@dataclass(eq=False)
class Ragged:
    """Tokens are numbered 0..N-1, sample after sample. Without shape or offsets, tensors are [N, ...]."""

    lengths: Ints
    places: Ints | Bools | None = None
    """Where they lie in the caller's flattened tensor, as indices or as a mask; None if token i is at place i."""
    shape: tuple[int, int] | None = None
    offsets: Tensor | None = None

    @classmethod
    def of(cls, input_ids: Tensor, attention_mask: Tensor | None) -> "Ragged":
        """Read the layout of a batch, with one copy from its device."""
        if not isinstance(input_ids, Tensor) or input_ids.dim() < 2:
            found = (
                tuple(input_ids.shape)
                if isinstance(input_ids, Tensor)
                else type(input_ids).__name__
            )
            raise ValueError(
                f"input_ids must be a tensor of shape [batch, tokens] or jagged, got {found}"
            )
        if input_ids.is_nested:
            if attention_mask is not None:
                raise ValueError(
                    "jagged input_ids carry their own lengths: pass attention_mask=None"
                )
            return cls._of_jagged(input_ids)
        count, width = input_ids.shape[:2]
        if attention_mask is None:
            return cls(np.full(count, width), shape=(count, width))
        if attention_mask.shape != (count, width):
            raise ValueError(
                f"attention_mask has shape {tuple(attention_mask.shape)}, "
                f"but input_ids has shape {tuple(input_ids.shape)}"
            )
        mask = download_mask(attention_mask, "attention_mask")
        return cls(mask.sum(1, np.int32).astype(np.int64), mask.reshape(-1), (count, width))

    @classmethod
    def _of_jagged(cls, x: Tensor) -> "Ragged":
        values, offsets, lengths = _jagged_parts(x)
        if lengths is None:
            host = offsets.cpu().numpy().astype(np.int64)
            sizes = host[1:] - host[:-1]
            if host[0] == 0 and host[-1] == values.shape[0]:
                return cls(sizes, offsets=offsets)
        else:
            host, sizes = np.split(
                torch.cat([offsets, lengths]).cpu().long().numpy(), [len(offsets)]
            )
        return cls(sizes, ranges(host[:-1], sizes), offsets=upload(boundaries(sizes), x.device))

    @cached_property
    def index(self) -> Ints | None:
        places: Any = self.places
        return np.flatnonzero(places) if self._masked else places

    @property
    def _masked(self) -> bool:
        return self.places is not None and self.places.dtype == bool

    @cached_property
    def starts(self) -> Ints:
        """[B + 1]: each sample's first token, then N."""
        return boundaries(self.lengths)

    def locate(self, x: Tensor, name: str = "the tensor") -> tuple[Tensor, Ints | None]:
        """`x` flattened to [places, ...], and each token's place in it (None: token i at place i)."""
        if x.is_nested:
            values, offsets, lengths = _jagged_parts(x)
            if offsets is self.offsets and lengths is None and values.shape[0] == self.starts[-1]:
                return values, None
            other = Ragged._of_jagged(x)
            if not np.array_equal(other.lengths, self.lengths):
                raise ValueError(
                    f"{name} has lengths {other.lengths}, but the batch has lengths {self.lengths}"
                )
            return values, other.index
        if self.shape is not None:
            if x.shape[:2] != self.shape:
                raise ValueError(
                    f"{name} has shape {tuple(x.shape)}, but the batch has shape {self.shape}"
                )
            return x.flatten(0, 1), self.index
        if self.offsets is None:
            return x, None
        count, longest = len(self.lengths), int(self.lengths.max(initial=0))
        if x.shape[:2] != (count, longest):
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, but the batch is jagged: "
                f"pass it jagged too, or right-padded to {(count, longest)}"
            )
        return x.flatten(0, 1), ranges(np.arange(count) * longest, self.lengths)

    def tokens(self, x: Tensor, name: str = "the tensor") -> Tensor:
        """The real tokens of `x`, as [N, ...]."""
        values, index = self.locate(x, name)
        return values if index is None else values.index_select(0, upload(index, x.device))

    def ids(self, input_ids: Tensor) -> np.ndarray:
        """[N] token ids on the host. A mask selects them with no index, which would outweigh them."""
        if input_ids.dim() != 2 or input_ids.is_floating_point() or input_ids.dtype == torch.bool:
            found = f"{input_ids.dtype} {tuple(input_ids.shape)}"
            raise ValueError(f"input_ids must be integers of shape [batch, tokens], got {found}")
        if self._masked:
            return input_ids.cpu().numpy().reshape(-1)[self.places]
        return self.tokens(input_ids).cpu().numpy()

    def predicted(self, response_mask: Tensor | None) -> Bools:
        """[N]: tokens under the mask (all, without one) that have a token before them."""
        if response_mask is None:
            wanted = np.ones(self.starts[-1], bool)
        else:
            wanted = download_mask(
                self.tokens(response_mask, "response_mask"), "response_mask"
            ).copy()
            if wanted.ndim != 1:
                raise ValueError(
                    f"response_mask has shape {tuple(response_mask.shape)}, not [batch, tokens]"
                )
        wanted[self.starts[:-1][self.lengths > 0]] = False
        return wanted

    def restore(self, tokens: Tensor) -> Tensor:
        """[N, ...] in the caller's form, with 0 on padding."""
        if self.offsets is not None:
            # This is nested_tensor_from_jagged without its validation, which costs more than the gather.
            from torch.nested._internal.nested_tensor import (
                NestedTensor,
                nested_view_from_values_offsets,
            )

            offsets, lengths = self.offsets.to(tokens.device), self.lengths.tolist() or [0]
            extremes = {
                "min_seqlen": min(lengths),
                "max_seqlen": max(lengths),
            }  # to_padded_tensor reads them
            if tokens.requires_grad:
                return nested_view_from_values_offsets(tokens, offsets, **extremes)
            return NestedTensor(
                tokens, offsets, _metadata_cache={k: torch.empty(n, 0) for k, n in extremes.items()}
            )
        if self.shape is None:
            return tokens
        if self.index is not None:
            padded = tokens.new_zeros(self.shape[0] * self.shape[1], *tokens.shape[1:])
            tokens = padded.index_put_((upload(self.index, tokens.device),), tokens)
        return tokens.reshape(*self.shape, *tokens.shape[1:])


def _jagged_parts(x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Values with the tensor's own ragged axis first, offsets, and lengths if it has gaps."""
    from torch.nested._internal.nested_tensor import NestedTensor

    if not isinstance(x, NestedTensor):
        raise ValueError("a nested tensor must have layout=torch.jagged")
    values = x.values() if x.requires_grad else x._values
    return (
        values.movedim(x._ragged_idx - 1, 0) if x._ragged_idx > 1 else values,
        x._offsets,
        x._lengths,
    )
