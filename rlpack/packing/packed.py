"""A packed micro-batch: an index map applied to tensors, one gather each way."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rlpack.packing.arrays import Gather, Ints, upload
from rlpack.packing.cost import Cost
from rlpack.packing.index_map import IndexMap
from rlpack.packing.prefix import PrefixTree
from rlpack.packing.ragged import Ragged
from rlpack.packing.spec import Spec

IGNORE = -100


def thd_fields(bounds: Ints, device: torch.device) -> dict[str, Any]:
    """For PackedSeqParams. One object serves as all four boundary tensors: Transformer Engine compares identities."""
    names = ("cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded", "cu_seqlens_kv_padded")
    longest = dict.fromkeys(("max_seqlen_q", "max_seqlen_kv"), int(np.diff(bounds).max()))
    return dict.fromkeys(names, upload(bounds.astype(np.int32), device)) | longest


def all_gather(own: Tensor, group: dist.ProcessGroup, rank: int, ranks: int) -> list[Tensor]:
    """Every rank's tensor. This rank's keeps its gradient."""
    shards = [own.new_empty(own.shape) for _ in range(ranks)]
    dist.all_gather(shards, own.detach().contiguous(), group=group)
    shards[rank] = own
    return shards


class Packed:
    """One context-parallel rank's part of a micro-batch: [1, T/cp] for THD, [B, S/cp] for BSHD."""

    def __init__(
        self, input_ids: Tensor, ragged: Ragged, index: IndexMap, layout: str, cp_rank: int = 0
    ) -> None:
        if not 0 <= cp_rank < index.cp:
            raise ValueError(f"cp_rank is {cp_rank}, but the spec has cp={index.cp}")
        self.ragged, self.index, self.layout, self.cp_rank = ragged, index, layout, cp_rank
        self.device = input_ids.device
        count = 1 if layout == "thd" else len(index.bounds) - 1
        self.shape = (count, index.total // index.cp // count)
        self._tokens = index.tokens_on(cp_rank)
        self._gathers: dict[bool, Gather] = {}
        self.token_ids = ragged.tokens(input_ids)  # [N]: the real tokens of all ranks
        self.input_ids = self._gather(self.token_ids, None, 0)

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
        """The next token of the same sample; -100 at its end and on padding."""
        if self.shared:
            raise ValueError(
                "a shared row has a label for each of its samples: use actor_forward, or share no prefix"
            )
        following = np.arange(1, len(self.index.rows) + 2)
        following[
            self.ragged.starts - 1
        ] = -1  # last tokens, and the extra entry that padding reads
        return self._shaped(
            Gather(following[self._tokens], self.device)(self.token_ids.long(), IGNORE)
        )

    @cached_property
    def padding_mask(self) -> Tensor:
        """True on padding, as Megatron's routers expect."""
        return self._shaped(upload(self._tokens < 0, self.device))

    @cached_property
    def multiplicity(self) -> Tensor:
        """How many samples each row stands for: 0 on padding, more than 1 in a shared prefix."""
        return self._per_row(np.bincount(self.index.rows)[self.index.rows])

    @cached_property
    def thd_fields(self) -> dict[str, Any]:
        return thd_fields(self.index.bounds, self.device)

    @property
    def cu_seqlens(self) -> Tensor:
        """int32 slot boundaries before the context-parallel cut, strictly increasing, ending at T."""
        return self.thd_fields["cu_seqlens_q"]

    @property
    def max_seqlen(self) -> int:
        return self.thd_fields["max_seqlen_q"]

    def packed_seq_params(self) -> Any:
        """Megatron's PackedSeqParams, or None for BSHD, which needs none."""
        if self.layout == "bshd":
            return None
        if self.shared:
            raise ValueError(
                "stock attention and RoPE cannot honour a shared prefix: run it with actor_forward"
            )
        from megatron.core.packed_seq_params import PackedSeqParams

        return PackedSeqParams(qkv_format="thd", **self.thd_fields)

    def pack(self, x: Tensor, fill: float = 0, *, dim: int = 1) -> Tensor:
        """Lay out a [B, S, ...] or jagged tensor of the batch like `input_ids`. Differentiable.

        `dim` names the token axis of a dense `x`; it is axis 1 of the result. A shared row takes
        the value of one of its samples.
        """
        return self._gather(*self.ragged.locate(x if dim == 1 else x.movedim(dim, 1)), fill)

    def unpack(
        self, y: Tensor | Sequence[Tensor], *, group: dist.ProcessGroup | None = None
    ) -> Tensor:
        """Return packed values to the input's form, with 0 on padding. Differentiable.

        Under context parallelism pass every rank's tensor, or this rank's and the `group`. With
        a group the gradient reaches this rank's rows only, so the ranks' gradients add up.
        """
        shards = [self._flat(part) for part in ([y] if isinstance(y, Tensor) else y)]
        if group is not None and len(shards) == 1 and self.index.cp > 1:
            shards = self._all_gather(shards[0], group)
        if len(shards) != self.index.cp:
            raise ValueError(
                f"cp={self.index.cp} needs a tensor from each rank, or group=; got {len(shards)}"
            )
        rows = shards[0] if len(shards) == 1 else torch.cat(shards)
        return self.ragged.restore(rows.index_select(0, self._places.to(rows.device)))

    @cached_property
    def _places(self) -> Tensor:
        return upload(self.index.places, self.device)

    def _all_gather(self, own: Tensor, group: dist.ProcessGroup) -> list[Tensor]:
        if (group.rank(), group.size()) != (self.cp_rank, self.index.cp):
            raise ValueError(
                f"packed as cp_rank {self.cp_rank} of {self.index.cp}, but is rank {group.rank()} of {group.size()}"
            )
        return all_gather(own, group, self.cp_rank, self.index.cp)

    def _gather(self, values: Tensor, places: Ints | None, fill: float) -> Tensor:
        if places is not None and places is not self.ragged.index:
            return self._gather(values.index_select(0, upload(places, values.device)), None, fill)
        if (key := places is None) not in self._gathers:
            index = self._tokens if places is None else np.append(places, -1)[self._tokens]
            self._gathers[key] = Gather(index, self.device)
        return self._shaped(self._gathers[key](values, fill))

    def _per_row(self, per_token: Ints) -> Tensor:
        return self._shaped(upload(np.append(per_token, 0)[self._tokens], self.device))

    def _shaped(self, rows: Tensor) -> Tensor:
        return rows.view(*self.shape, *rows.shape[1:])

    def _flat(self, y: Tensor) -> Tensor:
        if y.shape[:2] == self.shape:
            return y.flatten(0, 1)
        if self.layout == "thd" and y.shape[:1] == self.shape[1:]:
            return y
        raise ValueError(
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
    """Pack [B, S] tokens under a 0/1 mask, or jagged ones, into one row: [1, T/cp].

    `share_prefix` stores common prefixes once, wherever the given or the default Cost says it pays.
    """
    ragged = Ragged.of(input_ids, attention_mask)
    if share_prefix:
        cost = share_prefix if isinstance(share_prefix, Cost) else Cost()
        index = IndexMap.shared(PrefixTree.of(ragged.ids(input_ids), ragged.lengths, cost), spec)
    else:
        index = IndexMap.thd(ragged.lengths, spec)
    return Packed(input_ids, ragged, index, "thd", cp_rank)


def preprocess_bshd(
    input_ids: Tensor, attention_mask: Tensor | None = None, spec: Spec = Spec(), cp_rank: int = 0
) -> Packed:
    """Right-pad [B, S] tokens under a 0/1 mask, or jagged ones, to the least aligned width: [B, S'/cp]."""
    ragged = Ragged.of(input_ids, attention_mask)
    return Packed(input_ids, ragged, IndexMap.bshd(ragged.lengths, spec), "bshd", cp_rank)
