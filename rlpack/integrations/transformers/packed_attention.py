"""A transformers layer's attention over one packed batch."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlpack.integrations.transformers.backend import Mask
from rlpack.ops.attention import attention
from rlpack.ops.handover import Handover
from rlpack.ops.recurrence import Recurrence
from rlpack.ops.runs import Runs
from rlpack.ops.ulysses import own_heads, split_by_heads, split_by_rows
from rlpack.packing.ancestors import Ancestors
from rlpack.packing.lineage import Lineage
from rlpack.packing.packed import Packed


class PackedAttention:
    """What every layer's attention needs to know of one micro-batch.

    With `ulysses`, each of those ranks runs the model on its `own_rows` of the batch.
    """

    def __init__(
        self,
        packed: Packed,
        handover: Handover = Handover(),
        ancestors: Ancestors | None = None,
        ulysses: dist.ProcessGroup | None = None,
    ) -> None:
        self.ulysses = ulysses
        self.own_rows = slice(0, packed.index.total)
        if ulysses is not None:
            size = packed.index.total // ulysses.size()
            self.own_rows = slice(ulysses.rank() * size, (ulysses.rank() + 1) * size)
        self.packed = packed
        self.handover = handover
        self.runs = Runs.of(packed.index, ancestors=ancestors)
        # Keyed by a mask's rule. The mask itself refers to this object, and a cycle would keep
        # device memory until the next garbage collection.
        self._windowed: dict[Any, Runs] = {}

    @property
    def positions(self) -> Tensor:
        """[rows]: the place of each of this rank's rows in its sample."""
        return self.packed.position_ids[0, self.own_rows]

    def recurrence(self) -> Recurrence:
        """The same micro-batch, for recurrent layers."""
        lineage = Lineage.of(self.packed.index, self.runs.ancestors, self.handover.own is not None)
        return Recurrence(lineage, self.packed.device, self.handover, self.ulysses)

    def model_inputs(self) -> dict[str, Any]:
        """The arguments with which a model runs this rank's rows."""
        input_ids = self.packed.input_ids[:, self.own_rows].long()
        return {
            "input_ids": input_ids,
            "position_ids": self.positions[None],
            # Without a mask, transformers would search the positions for samples by itself.
            "attention_mask": torch.ones_like(input_ids, dtype=torch.bool),
            "use_cache": False,
        }

    def __call__(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Mask,
        scaling: float | None = None,
        dropout: float = 0.0,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """[rows, heads, d] from [rows, heads or kv_heads, d]. `s_aux` has each head's sink."""
        if self.ulysses is not None:
            query, key, value = (split_by_heads(x, self.ulysses) for x in (query, key, value))
            if s_aux is not None:
                s_aux = own_heads(s_aux, self.ulysses)
        key = self.handover.pooled((module, "key"), key)
        value = self.handover.pooled((module, "value"), value)
        runs = self._runs_under(mask)
        out = attention(query, key, value, runs, scaling, cap=softcap, sinks=s_aux, dropout=dropout)
        if self.ulysses is not None:
            out = split_by_rows(out, self.ulysses)
        return out

    def _runs_under(self, mask: Mask) -> Runs:
        if mask.size is None:
            return self.runs
        if mask.sees not in self._windowed:
            narrowed = self.runs.within(mask.size, self.packed.index, mask.is_chunked())
            self._windowed[mask.sees] = narrowed
        return self._windowed[mask.sees]
