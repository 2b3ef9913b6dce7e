"""Where a batch's real tokens lie in the caller's tensors: under a mask, jagged, or flat."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from rlpack.errors import InputError
from rlpack.packing.arrays import Bools, Ints, boundaries, download_mask, ranges, upload


@dataclass(eq=False)
class Ragged:
    """The form of a batch of B samples. Its tokens are numbered 0..N-1, sample after sample.

    A batch is dense if it has a `shape`, and jagged if it has `offsets`. With neither it is flat:
    its tensors are [N, ...].

    Attributes:
        lengths: [B]: the tokens in each sample.
        places: Where the tokens lie in the caller's flattened tensor, as indices or as a mask.
            None if token i is at place i.
        shape: (B, S) of a dense batch.
        offsets: [B + 1]: the offsets to give jagged results. Where possible this is the caller's
            own tensor, since torch combines jagged tensors only if they have the same one.
    """

    lengths: Ints
    places: Ints | Bools | None = None
    shape: tuple[int, int] | None = None
    offsets: Tensor | None = None

    @classmethod
    def of(cls, input_ids: Tensor, attention_mask: Tensor | None) -> "Ragged":
        """Read the form of a batch, with one copy from its device.

        Args:
            input_ids: [B, S, ...], or a jagged tensor of B samples.
            attention_mask: [B, S] of 0 and 1, or None if all tokens are real.

        Raises:
            InputError: `input_ids` is neither of these, or the mask does not fit it.
        """
        expected = "input_ids must be a tensor of shape [batch, tokens] or jagged"
        if not isinstance(input_ids, Tensor):
            raise InputError(f"{expected}, got {type(input_ids).__name__}")
        if input_ids.dim() < 2:
            raise InputError(f"{expected}, got {tuple(input_ids.shape)}")
        if input_ids.is_nested:
            if attention_mask is not None:
                raise InputError(
                    "jagged input_ids carry their own lengths: pass attention_mask=None"
                )
            return cls._of_jagged(input_ids)

        count, width = input_ids.shape[:2]
        if attention_mask is None:
            return cls(np.full(count, width), shape=(count, width))
        if attention_mask.shape != (count, width):
            raise InputError(
                f"attention_mask has shape {tuple(attention_mask.shape)}, "
                f"but input_ids has shape {tuple(input_ids.shape)}"
            )
        mask = download_mask(attention_mask, "attention_mask")
        lengths = mask.sum(1, np.int32).astype(np.int64)  # the narrower sum is quicker
        return cls(lengths, places=mask.reshape(-1), shape=(count, width))

    @classmethod
    def _of_jagged(cls, x: Tensor) -> "Ragged":
        values, offsets, own_lengths = _jagged_parts(x)
        if own_lengths is None:
            edges = offsets.cpu().numpy().astype(np.int64)
            lengths = edges[1:] - edges[:-1]
            if edges[0] == 0 and edges[-1] == values.shape[0]:
                return cls(lengths, offsets=offsets)
        else:
            both = torch.cat([offsets, own_lengths]).cpu().long().numpy()
            edges, lengths = np.split(both, [len(offsets)])
        # Some values belong to no sample. Results have no such gaps, so their offsets are new.
        places = ranges(edges[:-1], lengths)
        return cls(lengths, places, offsets=upload(boundaries(lengths), x.device))

    @cached_property
    def index(self) -> Ints | None:
        """[N]: `places` as indices."""
        if self.places is not None and self._masked:
            return np.flatnonzero(self.places)
        return cast("Ints | None", self.places)

    @property
    def _masked(self) -> bool:
        return self.places is not None and self.places.dtype == bool

    @cached_property
    def starts(self) -> Ints:
        """[B + 1]: each sample's first token, then N."""
        return boundaries(self.lengths)

    def locate(self, x: Tensor, name: str = "the tensor") -> tuple[Tensor, Ints | None]:
        """Find the batch's tokens in a tensor, without gathering them.

        Args:
            x: Values for the tokens: in the batch's own form, or jagged, or for a jagged batch
                right-padded to its longest sample.
            name: What an error calls `x`.

        Returns:
            `x` flattened to [places, ...], and [N]: each token's place in it. The second is None
            if token i is at place i.

        Raises:
            InputError: The shape or the lengths of `x` are not the batch's.
        """
        if x.is_nested:
            return self._locate_in_jagged(x, name)
        if self.shape is not None:
            if x.shape[:2] != self.shape:
                raise InputError(
                    f"{name} has shape {tuple(x.shape)}, but the batch has shape {self.shape}"
                )
            return x.flatten(0, 1), self.index
        if self.offsets is not None:
            return self._locate_in_right_padded(x, name)
        return x, None

    def _locate_in_jagged(self, x: Tensor, name: str) -> tuple[Tensor, Ints | None]:
        values, offsets, own_lengths = _jagged_parts(x)
        # The batch's own offsets need no copy from the device to be compared.
        if offsets is self.offsets and own_lengths is None and values.shape[0] == self.starts[-1]:
            return values, None
        other = Ragged._of_jagged(x)
        if not np.array_equal(other.lengths, self.lengths):
            raise InputError(
                f"{name} has lengths {other.lengths}, but the batch has lengths {self.lengths}"
            )
        return values, other.index

    def _locate_in_right_padded(self, x: Tensor, name: str) -> tuple[Tensor, Ints]:
        count = len(self.lengths)
        longest = int(self.lengths.max(initial=0))
        if x.shape[:2] != (count, longest):
            raise InputError(
                f"{name} has shape {tuple(x.shape)}, but the batch is jagged: "
                f"pass it jagged too, or right-padded to {(count, longest)}"
            )
        sample_starts = np.arange(count) * longest
        return x.flatten(0, 1), ranges(sample_starts, self.lengths)

    def tokens(self, x: Tensor, name: str = "the tensor") -> Tensor:
        """[N, ...]: the real tokens of `x`. Arguments and errors are those of `locate`."""
        values, places = self.locate(x, name)
        if places is None:
            return values
        return values.index_select(0, upload(places, x.device))

    def ids(self, input_ids: Tensor) -> np.ndarray:
        """[N]: the token ids, on the host.

        Raises:
            InputError: `input_ids` does not hold one integer for each token.
        """
        if input_ids.dim() != 2 or input_ids.is_floating_point() or input_ids.dtype == torch.bool:
            found = f"{input_ids.dtype} {tuple(input_ids.shape)}"
            raise InputError(f"input_ids must be integers of shape [batch, tokens], got {found}")
        if self._masked:  # an index would take as much memory as the ids themselves
            return input_ids.cpu().numpy().reshape(-1)[self.places]
        return self.tokens(input_ids).cpu().numpy()

    def predicted(self, response_mask: Tensor | None) -> Bools:
        """[N]: the tokens under the mask (all, without one) that have a token before them.

        Raises:
            InputError: The mask does not hold one 0 or 1 for each token.
        """
        if response_mask is None:
            wanted = np.ones(self.starts[-1], bool)
        else:
            per_token = self.tokens(response_mask, "response_mask")
            # Without the copy, the write below could reach the caller's tensor.
            wanted = download_mask(per_token, "response_mask").copy()
            if wanted.ndim != 1:
                raise InputError(
                    f"response_mask has shape {tuple(response_mask.shape)}, not [batch, tokens]"
                )
        first_tokens = self.starts[:-1][self.lengths > 0]
        wanted[first_tokens] = False
        return wanted

    def restore(self, tokens: Tensor) -> Tensor:
        """Put [N, ...] values in the batch's form, with 0 on padding. Differentiable."""
        if self.offsets is not None:
            lengths = self.lengths.tolist() or [0]
            return _jagged(tokens, self.offsets.to(tokens.device), min(lengths), max(lengths))
        if self.shape is None:
            return tokens
        count, width = self.shape
        trailing = tokens.shape[1:]
        if self.index is None:
            return tokens.reshape(count, width, *trailing)
        padded = tokens.new_zeros(count * width, *trailing)
        padded.index_put_((upload(self.index, tokens.device),), tokens)
        return padded.reshape(count, width, *trailing)


def _jagged(values: Tensor, offsets: Tensor, shortest: int, longest: int) -> Tensor:
    """A jagged tensor that knows its extreme lengths, which `to_padded_tensor` reads."""
    # The public `nested_tensor_from_jagged` goes through the dispatcher to make a view. On torch
    # 2.13 that adds a third to packing and unpacking 14,000 tokens (benchmarks/packing.py), so
    # only a tensor that needs the view for its gradient gets one.
    from torch.nested._internal.nested_tensor import NestedTensor, nested_view_from_values_offsets

    if values.requires_grad:
        return nested_view_from_values_offsets(
            values, offsets, min_seqlen=shortest, max_seqlen=longest
        )
    # torch keeps each of these numbers as the length of an empty tensor.
    extremes = {"min_seqlen": torch.empty(shortest, 0), "max_seqlen": torch.empty(longest, 0)}
    return NestedTensor(values, offsets, _metadata_cache=extremes)


def _jagged_parts(x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Values with the tensor's own ragged axis first, offsets, and lengths if it has gaps."""
    if not hasattr(x, "offsets"):  # much quicker than reading a jagged tensor's `layout`
        raise InputError("a nested tensor must have layout=torch.jagged")
    jagged: Any = x  # torch's annotations lack the methods of a jagged tensor
    # `values()` makes a view too, at the cost that `_jagged` describes.
    values = jagged.values() if x.requires_grad else jagged._values

    # The ragged axis has a symbolic size. The values lack the batch axis before it.
    is_ragged = [isinstance(size, torch.SymInt) for size in x.shape[1:]]
    ragged_axis = is_ragged.index(True)
    if ragged_axis > 0:
        values = values.movedim(ragged_axis, 0)
    return values, jagged.offsets(), jagged.lengths()
