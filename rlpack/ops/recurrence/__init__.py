"""Recurrent layers over a tree of rows: gated delta net, Mamba 2 and short convolutions.

Both recurrences keep a matrix S for each head, and read `out = query S` after each row:

    Mamba 2:          S = decay S + key^T value
    gated delta net:  S = decay S + key^T beta (value - key decay S)

A kernel runs many sequences side by side, each from a state of its own. So a tree takes one call
for each of its levels. Only the rows of very short stretches are scanned more than once.
"""

from collections.abc import Hashable
from functools import cached_property
from importlib.util import find_spec

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import conv2d

from rlpack.ops.handover import Handover
from rlpack.ops.recurrence import by_chunks, by_fla
from rlpack.ops.recurrence.kernel import Operands, Scan, Sequences
from rlpack.ops.ulysses import own_heads, split_by_heads, split_by_rows
from rlpack.packing.arrays import Gather, Ints, upload
from rlpack.packing.lineage import NONE, Histories, Lineage

__all__ = ["Recurrence"]

HAS_FLA = find_spec("fla") is not None


class Recurrence:
    """What every recurrent layer needs to know of one micro-batch. Its methods are differentiable.

    Each takes a `name` for the layer's state, which must be the same in every piece.

    Args:
        lineage: The tree of all its rows.
        device: Where the layers run.
        handover: Its ties to other pieces.
        group: The ranks that split its rows. Each then computes some heads for all the rows.
        given_rows: The rows as the layers pass them, rank after rank. None if they are in order.
    """

    def __init__(
        self,
        lineage: Lineage,
        device: torch.device,
        handover: Handover = Handover(),
        group: dist.ProcessGroup | None = None,
        given_rows: Ints | None = None,
    ) -> None:
        self._lineage = lineage
        self._device = device
        self._handover = handover
        self._group = group if group is not None and group.size() > 1 else None
        self._given_rows = np.arange(len(lineage.parents)) if given_rows is None else given_rows
        self._layouts: dict[int, tuple[Histories, Gather, Gather]] = {}

    def convolve(
        self, name: Hashable, x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int = 1
    ) -> Tensor:
        """A causal convolution of each channel by itself.

        Args:
            name: Of the layer's state.
            x: [rows, channels].
            weight: [channels, width]. The last column weighs the row itself.
            bias: [channels].
            dilation: The distance between the rows that it reads.

        Returns:
            [rows, channels].
        """
        x = self._all_rows(x)
        weight = own_heads(weight, self._group)
        if bias is not None:
            bias = own_heads(bias, self._group)
        size = (weight.shape[1] - 1) * dilation
        histories, lay_out, pick_rows = self._layout(size)
        inherited = self._handover.inherited(name)
        if inherited is not None:
            x = torch.cat([x, inherited.flatten(0, 1)])
        extended = lay_out(x)

        # As an image of one line with its channels last, which needs no transposed copy.
        image = extended[None, None].permute(0, 3, 1, 2).to(weight.dtype)
        taps = weight[:, None, None]
        out = conv2d(image, taps, bias, dilation=(1, dilation), groups=len(weight))
        out = pick_rows(out.permute(0, 2, 3, 1).flatten(0, 2)).to(x.dtype)

        if self._handover.own is not None:
            last_inputs = histories.places[self._lineage.exits, None] + np.arange(1 - size, 1)
            out = self._handover.leave(name, extended[upload(last_inputs, self._device)], out)
        return self._own_rows(out)

    def gated_delta(
        self,
        name: Hashable,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        beta: Tensor,
    ) -> Tensor:
        """The gated delta rule, on queries and keys that it scales to a length of 1.

        Args:
            name: Of the layer's state.
            query: [rows, key heads, d].
            key: [rows, key heads, d].
            value: [rows, heads, any width], where the key heads divide the heads.
            log_decay: [rows, heads], at most 0.
            beta: [rows, heads]: how far a row overwrites what its key holds.

        Returns:
            Like `value`. It is divided by sqrt(d).
        """
        return self._scan(name, Operands(query, key, value, log_decay, beta))

    def state_space(
        self, name: Hashable, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor
    ) -> Tensor:
        """Mamba 2's scan. Its C is the query, B the key, x dt the value, and A dt the log-decay.

        The shapes are those of `gated_delta`. Nothing is scaled.
        """
        return self._scan(name, Operands(query, key, value, log_decay))

    def _scan(self, name: Hashable, operands: Operands) -> Tensor:
        scan: Scan = by_chunks.scan
        if HAS_FLA and operands.value.is_cuda and operands.value.itemsize == 2:
            scan = by_fla.scan
        levels = self._lineage.levels
        sizes = [len(level.rows) for level in levels]
        by_level = [
            self._into_levels(self._all_rows(x)).split(sizes) for x in operands if x is not None
        ]
        states = self._handover.inherited(name)
        outs = []
        left = []
        for number, (parents, sequences, exits) in enumerate(self._steps):
            level_operands = Operands(*(parts[number] for parts in by_level))
            initial = None if states is None else parents(states)
            with torch.autocast(self._device.type, enabled=False):
                out, states = scan(level_operands, sequences, initial)
            outs.append(out)
            if len(exits):
                assert states is not None
                left.append(states[exits])

        out = self._out_of_levels(outs[0] if len(outs) == 1 else torch.cat(outs))
        if left:
            out = self._handover.leave(name, torch.cat(left)[self._exit_order], out)
        return self._own_rows(out)

    def _all_rows(self, x: Tensor) -> Tensor:
        return x if self._group is None else split_by_heads(x, self._group)

    def _own_rows(self, x: Tensor) -> Tensor:
        return x if self._group is None else split_by_rows(x, self._group)

    def _layout(self, size: int) -> tuple[Histories, Gather, Gather]:
        """A convolution's rows, how to gather them, and how to pick the given rows' outputs."""
        if size not in self._layouts:
            histories = self._lineage.histories(size)
            sources = histories.sources.copy()
            is_row = (sources != NONE) & (sources < len(self._given_rows))
            sources[is_row] = self._given_rows.argsort()[sources[is_row]]
            outputs = histories.places[self._given_rows] - size
            gathers = Gather(sources, self._device), Gather(outputs, self._device)
            self._layouts[size] = (histories, *gathers)
        return self._layouts[size]

    @cached_property
    def _steps(self) -> list[tuple[Gather, Sequences, Tensor]]:
        """For each level: how to get its first states, its sequences, and those that are exits."""
        levels = self._lineage.levels
        steps = []
        for level in levels:
            exits = np.flatnonzero(np.isin(level.last_rows, self._lineage.exits))
            needs_states = level is not levels[-1] or len(exits) > 0
            sequences = Sequences(level.lengths, self._device, needs_states)
            parents = Gather(level.parents, self._device)
            steps.append((parents, sequences, upload(exits, self._device)))
        return steps

    @cached_property
    def _exit_order(self) -> Tensor:
        last_rows = np.concatenate([level.last_rows for level in self._lineage.levels])
        return upload(last_rows[np.isin(last_rows, self._lineage.exits)].argsort(), self._device)

    @cached_property
    def _level_order(self) -> Ints:
        rows = np.concatenate([level.rows for level in self._lineage.levels])
        return self._given_rows.argsort()[rows]

    @cached_property
    def _into_levels(self) -> Gather:
        return Gather(self._level_order, self._device)

    @cached_property
    def _out_of_levels(self) -> Gather:
        _, first_copies = np.unique(self._level_order, return_index=True)
        return Gather(first_copies, self._device)
