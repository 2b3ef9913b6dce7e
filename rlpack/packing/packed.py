"""A packed micro-batch: an index map applied to tensors, one gather each way."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rlpack.errors import InputError
from rlpack.packing.arrays import Gather, Ints, upload
from rlpack.packing.cost import Cost
from rlpack.packing.index_map import IndexMap
from rlpack.packing.prefix import PrefixTree
from rlpack.packing.ragged import Ragged
from rlpack.packing.spec import Spec

IGNORE = -100
"""The label of a row that predicts nothing."""


def thd_fields(bounds: Ints, device: torch.device) -> dict[str, Any]:
    """The arguments of Megatron's `PackedSeqParams` for these slot boundaries."""
    # One object serves as all four tensors, because Transformer Engine compares identities.
    cu_seqlens = upload(bounds.astype(np.int32), device)
    longest = int(np.diff(bounds).max())
    return {
        "cu_seqlens_q": cu_seqlens,
        "cu_seqlens_kv": cu_seqlens,
        "cu_seqlens_q_padded": cu_seqlens,
        "cu_seqlens_kv_padded": cu_seqlens,
        "max_seqlen_q": longest,
        "max_seqlen_kv": longest,
    }


def all_gather(own: Tensor, group: dist.ProcessGroup, rank: int, ranks: int) -> list[Tensor]:
    """Every rank's tensor. This rank's keeps its gradient."""
    shards = [own.new_empty(own.shape) for _ in range(ranks)]
    dist.all_gather(shards, own.detach().contiguous(), group=group)
    shards[rank] = own
    return shards


class Packed:
    """One context-parallel rank's part of a micro-batch.

    `preprocess_thd` and `preprocess_bshd` make one. The micro-batch has B samples with N real
    tokens, in T padded rows.

    Args:
        input_ids: The batch, in the form that `ragged` describes.
        ragged: Where its real tokens lie.
        index: The row of each token.
        layout: "thd" or "bshd".
        cp_rank: The context-parallel rank whose rows to hold.

    Attributes:
        shape: The packed shape: (1, T/cp) for THD, and (B, padded width/cp) for BSHD.
        input_ids: The packed tokens, with 0 on padding. They have the packed shape, as do
            `position_ids`, `labels`, `padding_mask` and `multiplicity`.
        token_ids: [N]: the real tokens of all ranks, sample after sample.

    Raises:
        InputError: `cp_rank` is not one of the context-parallel ranks.
    """

    def __init__(
        self, input_ids: Tensor, ragged: Ragged, index: IndexMap, layout: str, cp_rank: int = 0
    ) -> None:
        if not 0 <= cp_rank < index.cp:
            raise InputError(f"cp_rank is {cp_rank}, but the spec has cp={index.cp}")
        self.ragged = ragged
        self.index = index
        self.layout = layout
        self.cp_rank = cp_rank
        self.device = input_ids.device
        count = 1 if layout == "thd" else len(index.bounds) - 1
        self.shape = (count, index.total // index.cp // count)

        # The token in each row. Padding has -1, and so reads an entry appended to a lookup table.
        self._tokens = index.tokens_on(cp_rank)
        self._gather_tokens = Gather(self._tokens, self.device)
        self._gather_places: Gather | None = None
        self.token_ids = ragged.tokens(input_ids)
        self.input_ids = self._shaped(self._gather_tokens(self.token_ids))

    @property
    def shared(self) -> bool:
        """Whether some row serves several samples. Only rlpack's attention can run such a batch."""
        return self.index.reach is not None

    @cached_property
    def position_ids(self) -> Tensor:
        """Each token's position among its sample's real tokens; 0 on padding."""
        return self._per_row(self.index.positions)

    @cached_property
    def labels(self) -> Tensor:
        """The next token of the same sample; -100 at its end and on padding.

        Raises:
            InputError: The batch shares a prefix.
        """
        if self.shared:
            raise InputError(
                "a shared row has a label for each of its samples: "
                "use actor_forward, or share no prefix"
            )
        token_count = len(self.index.rows)
        next_token = np.arange(token_count + 1) + 1
        # Before each start is a sample's last token. Before the first is the entry for padding.
        next_token[self.ragged.starts - 1] = -1
        gather = Gather(next_token[self._tokens], self.device)
        return self._shaped(gather(self.token_ids.long(), IGNORE))

    @cached_property
    def padding_mask(self) -> Tensor:
        """True on padding, as Megatron's routers expect."""
        return self._shaped(upload(self._tokens < 0, self.device))

    @cached_property
    def multiplicity(self) -> Tensor:
        """How many samples each row stands for: 0 on padding, more than 1 in a shared prefix."""
        tokens_in_row = np.bincount(self.index.rows)
        return self._per_row(tokens_in_row[self.index.rows])

    @cached_property
    def thd_fields(self) -> dict[str, Any]:
        """The boundary and length arguments of Megatron's `PackedSeqParams`."""
        return thd_fields(self.index.bounds, self.device)

    @property
    def cu_seqlens(self) -> Tensor:
        """[slots + 1] int32 boundaries before the context-parallel cut, rising strictly to T."""
        return self.thd_fields["cu_seqlens_q"]

    @property
    def max_seqlen(self) -> int:
        """The rows of the largest slot, before the context-parallel cut."""
        return self.thd_fields["max_seqlen_q"]

    def packed_seq_params(self) -> Any:
        """Describe the slots to a stock Megatron model.

        Returns:
            Megatron's `PackedSeqParams`, or None for BSHD, which needs none.

        Raises:
            InputError: The batch shares a prefix.
        """
        if self.layout == "bshd":
            return None
        if self.shared:
            raise InputError(
                "stock attention and RoPE cannot honour a shared prefix: run it with actor_forward"
            )
        from megatron.core.packed_seq_params import PackedSeqParams  # an optional dependency

        return PackedSeqParams(qkv_format="thd", **self.thd_fields)

    def pack(self, x: Tensor, fill: float = 0, *, dim: int = 1) -> Tensor:
        """Lay out another tensor of the batch like `input_ids`. Differentiable.

        Args:
            x: [B, S, ...], or jagged with the batch's lengths. If the batch is jagged, a dense `x`
                must be right-padded to the longest sample.
            fill: The value on padding.
            dim: The token axis of a dense `x`. It becomes axis 1 of the result.

        Returns:
            [*shape, ...]. A shared row takes the value of one of its samples.

        Raises:
            InputError: The shape or the lengths of `x` are not the batch's.
        """
        if dim != 1:
            x = x.movedim(dim, 1)
        values, places = self.ragged.locate(x)
        if places is None:
            rows = self._gather_tokens(values, fill)
        elif places is self.ragged.index:
            # Tensors in the batch's own form go straight from their places to their rows.
            if self._gather_places is None:
                place_of_row = np.append(places, -1)[self._tokens]
                self._gather_places = Gather(place_of_row, self.device)
            rows = self._gather_places(values, fill)
        else:
            tokens = values.index_select(0, upload(places, values.device))
            rows = self._gather_tokens(tokens, fill)
        return self._shaped(rows)

    def unpack(
        self, y: Tensor | Sequence[Tensor], *, group: dist.ProcessGroup | None = None
    ) -> Tensor:
        """Return packed values to the input's form. Differentiable.

        Args:
            y: [*shape, ...], or for THD also [T/cp, ...]. Under context parallelism, either every
                rank's tensor in rank order, or this rank's together with `group`.
            group: The context-parallel ranks to gather from. The gradient then reaches this rank's
                rows only, so the ranks' gradients add up.

        Returns:
            [B, S, ...] with 0 on padding, or a jagged tensor if the input was one.

        Raises:
            InputError: `y` does not have the packed shape, a rank's tensor is missing, or `group`
                is not the one that the batch was packed for.
        """
        parts = [y] if isinstance(y, Tensor) else y
        shards = [self._flat(part) for part in parts]
        if group is not None and len(shards) == 1 and self.index.cp > 1:
            shards = self._all_gather(shards[0], group)
        if len(shards) != self.index.cp:
            raise InputError(
                f"cp={self.index.cp} needs a tensor from each rank, or group=; got {len(shards)}"
            )
        rows = shards[0] if len(shards) == 1 else torch.cat(shards)
        tokens = rows.index_select(0, self._places.to(rows.device))
        return self.ragged.restore(tokens)

    @cached_property
    def _places(self) -> Tensor:
        return upload(self.index.places, self.device)

    def _all_gather(self, own: Tensor, group: dist.ProcessGroup) -> list[Tensor]:
        if group.rank() != self.cp_rank or group.size() != self.index.cp:
            raise InputError(
                f"packed as cp_rank {self.cp_rank} of {self.index.cp}, "
                f"but is rank {group.rank()} of {group.size()}"
            )
        return all_gather(own, group, self.cp_rank, self.index.cp)

    def _per_row(self, per_token: Ints) -> Tensor:
        """[N] host values in the packed shape, with 0 on padding."""
        per_row = np.append(per_token, 0)[self._tokens]
        return self._shaped(upload(per_row, self.device))

    def _shaped(self, rows: Tensor) -> Tensor:
        """[T/cp, ...] as [*shape, ...]."""
        return rows.view(*self.shape, *rows.shape[1:])

    def _flat(self, y: Tensor) -> Tensor:
        """[*shape, ...] as [T/cp, ...]."""
        if y.shape[:2] == self.shape:
            return y.flatten(0, 1)
        if self.layout == "thd" and y.shape[:1] == self.shape[1:]:
            return y
        raise InputError(
            f"cannot unpack shape {tuple(y.shape)}: the packed batch has shape {self.shape}"
        )


def preprocess_thd(
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    spec: Spec = Spec(),
    cp_rank: int = 0,
    *,
    share_prefix: bool | Cost = False,
) -> Packed:
    """Pack the samples of a batch one after another, into a single sequence of T rows.

    Args:
        input_ids: [B, S], or a jagged tensor of B samples.
        attention_mask: [B, S]: 1 on real tokens and 0 on padding, which may lie anywhere. None if
            all tokens are real, as in a jagged tensor.
        spec: The alignment, and the number of context-parallel ranks.
        cp_rank: The context-parallel rank whose rows to return.
        share_prefix: Whether to store common prefixes once, wherever that pays. A `Cost` turns it
            on and judges what pays; True uses the default one.

    Returns:
        This rank's part, of shape [1, T/cp].

    Raises:
        InputError: `input_ids` has neither form, the mask does not fit it, `cp_rank` is out of
            range, T is past the range of int32, or the tokens to share are not integers.
    """
    ragged = Ragged.of(input_ids, attention_mask)
    if share_prefix:
        cost = share_prefix if isinstance(share_prefix, Cost) else Cost()
        tree = PrefixTree.of(ragged.ids(input_ids), ragged.lengths, cost)
        index = IndexMap.shared(tree, spec)
    else:
        index = IndexMap.thd(ragged.lengths, spec)
    return Packed(input_ids, ragged, index, "thd", cp_rank)


def preprocess_bshd(
    input_ids: Tensor, attention_mask: Tensor | None = None, spec: Spec = Spec(), cp_rank: int = 0
) -> Packed:
    """Right-pad the samples of a batch to the least aligned width W.

    Args:
        input_ids: [B, S], or a jagged tensor of B samples.
        attention_mask: [B, S]: 1 on real tokens and 0 on padding, which may lie anywhere. None if
            all tokens are real, as in a jagged tensor.
        spec: The alignment, and the number of context-parallel ranks.
        cp_rank: The context-parallel rank whose rows to return.

    Returns:
        This rank's part, of shape [B, W/cp].

    Raises:
        InputError: `input_ids` has neither form, the mask does not fit it, `cp_rank` is out of
            range, or B * W is past the range of int32.
    """
    ragged = Ragged.of(input_ids, attention_mask)
    index = IndexMap.bshd(ragged.lengths, spec)
    return Packed(input_ids, ragged, index, "bshd", cp_rank)
