"""A transformers layer's attention over one packed batch."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad

from rlpack.integrations.transformers.backend import Mask
from rlpack.ops.attention import attention
from rlpack.ops.handover import Handover
from rlpack.ops.runs import Runs
from rlpack.ops.ulysses import split_by_heads, split_by_rows
from rlpack.ops.window import Window, window_attention
from rlpack.packing.ancestors import Ancestors
from rlpack.packing.arrays import Ints
from rlpack.packing.packed import Packed


class PackedAttention:
    """Gives each layer the fast kernels, unless its window cuts a sample or it has dropout.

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
        self.longest = int(packed.index.positions.max(initial=0)) + 1
        # Keyed by a mask's rule. The mask itself refers to this object, and a cycle would keep
        # device memory until the next garbage collection.
        self.windows: dict[tuple[Any, torch.device], Window] = {}

    def model_inputs(self) -> dict[str, Any]:
        """The arguments with which a model runs this rank's rows."""
        input_ids = self.packed.input_ids[:, self.own_rows].long()
        return {
            "input_ids": input_ids,
            "position_ids": self.packed.position_ids[:, self.own_rows],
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
        **options: Any,
    ) -> Tensor:
        """[rows, heads, d] from [rows, heads or kv_heads, d]."""
        if scaling is None:
            scaling = query.shape[-1] ** -0.5
        # Latent attention has values of another width than its keys. The kernels take one width.
        value_width = value.shape[-1]
        width = max(key.shape[-1], value_width)
        query, key, value = (_widened(x, width) for x in (query, key, value))
        if self.ulysses is not None:
            query, key, value = (split_by_heads(x, self.ulysses) for x in (query, key, value))
        key = self.handover.pooled((module, "key"), key)
        value = self.handover.pooled((module, "value"), value)

        if dropout or self._cuts_samples(mask):
            window = self._window(mask, query.device)
            out = window_attention(query, key, value, window, scaling, dropout)
        else:
            out = attention(query, key, value, self.runs, scaling)
        if self.ulysses is not None:
            out = split_by_rows(out, self.ulysses)
        return out if width == value_width else out[..., :value_width].contiguous()

    def _cuts_samples(self, mask: Mask) -> bool:
        return mask.size is not None and mask.size < self.longest

    def _window(self, mask: Mask, device: torch.device) -> Window:
        if (mask.sees, device) not in self.windows:
            positions = self.packed.position_ids[0].cpu().numpy()
            earliest = self._earliest(mask, positions)
            if self.runs.ancestors is not None:
                positions = np.concatenate([positions, self.runs.ancestors.positions])
            self.windows[mask.sees, device] = Window.of(self.runs, positions, earliest, device)
        return self.windows[mask.sees, device]

    def _earliest(self, mask: Mask, positions: Ints) -> Ints:
        """The first position that each row sees."""
        if mask.size is None or not self._cuts_samples(mask):
            return np.zeros_like(positions)
        # Position `size` sees the one before it in a sliding window, but opens a new chunk.
        batch, head, query, key = torch.tensor(
            [0, 0, mask.size, mask.size - 1], device=self.packed.device
        )
        if mask.sees(batch, head, query, key):
            return positions - (mask.size - 1)
        return positions - positions % mask.size


def _widened(x: Tensor, width: int) -> Tensor:
    if x.shape[-1] < width:
        x = pad(x, (0, width - x.shape[-1]))
    return x.contiguous()
