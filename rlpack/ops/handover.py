"""How a piece hands its state to the pieces below it, and gets that state's gradient back.

An attention layer's state is its keys and values. A recurrent layer's is what it holds at the rows
from which other pieces go on.

Both state and gradient travel outside autograd's graph, in a `State`. That is what lets a piece run
without a graph, in another call of a pipeline, or within a recomputed layer.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rlpack.ops.scoring import Scores
from rlpack.ops.ties import after
from rlpack.packing.batch import MicroBatch


@dataclass(eq=False)
class State:
    """What a waiting piece leaves on this rank, under a name for each layer and kind."""

    tensors: dict[Hashable, Tensor] = field(default_factory=dict)
    gradients: dict[Hashable, Tensor] = field(default_factory=dict)
    """In fp32, since many pieces add to them."""
    scores: Scores | None = None
    """A kept piece's results, which hold its graph."""
    generators: Any = None
    """The state of the random generators before a held piece ran."""

    def add_gradient(self, name: Hashable, gradient: Tensor) -> None:
        if name in self.gradients:
            self.gradients[name] += gradient
        else:
            self.gradients[name] = gradient.to(torch.float32, copy=True)


@dataclass(frozen=True, eq=False)
class Handover:
    """One micro-batch's ties to other pieces."""

    own: State | None = None
    """Set if pieces below will read this one."""
    above: Sequence[State] = ()

    def pooled(self, name: Hashable, own_rows: Tensor) -> Tensor:
        """[rows, ...]: a layer's keys or values for this piece's rows, then for those above it."""
        if self.own is None and not self.above:
            return own_rows
        return _Pool.apply(own_rows, self, name)

    def joined(self, name: Hashable, own_rows: Tensor) -> Tensor:
        """What `pooled` gives, without any tie to a gradient."""
        if not self.above:
            return own_rows
        return torch.cat([own_rows, *(state.tensors[name] for state in self.above)])

    def inherited(self, name: Hashable) -> Tensor | None:
        """What the pieces above have left under this name, one after another, if there are any."""
        if not self.above:
            return None
        # Autograd visits only what leads to a leaf, so the pool gets one, of no rows.
        no_rows = self.above[0].tensors[name][:0].clone().requires_grad_()
        return Handover(above=self.above).pooled(name, no_rows)

    def leave(self, name: Hashable, state: Tensor, out: Tensor) -> Tensor:
        """Leave `state` to the pieces below. Returns `out`, whose backward pass brings theirs."""
        return after(out, Handover(self.own).pooled(name, state))


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own_rows: Tensor, handover: Handover, name: Hashable) -> Tensor:
        ctx.handover = handover
        ctx.name = name
        if handover.own is not None:
            # A later forward pass of the same piece must not change what others have read.
            handover.own.tensors.setdefault(name, own_rows.detach())
        return handover.joined(name, own_rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        handover = ctx.handover
        sizes = [len(state.tensors[ctx.name]) for state in handover.above]
        d_own, *d_above = gradient.split([len(gradient) - sum(sizes), *sizes])
        for state, part in zip(handover.above, d_above, strict=True):
            state.add_gradient(ctx.name, part)
        if handover.own is not None and ctx.name in handover.own.gradients:
            d_own = handover.own.gradients.pop(ctx.name).add_(d_own)
        return d_own, None, None


def with_handovers(micro_batches: Iterator[MicroBatch]) -> Iterator[tuple[MicroBatch, Handover]]:
    """Keep the states of the waiting pieces, and let each go once nothing below it is left."""
    waiting: list[State] = []
    for micro_batch in micro_batches:
        step = micro_batch.step
        if step.is_dummy:
            yield micro_batch, Handover()
            continue
        own = waiting[step.depth] if step.action.resumes else None
        del waiting[step.depth :]
        depths = [] if micro_batch.ancestors is None else micro_batch.ancestors.depths
        above = [waiting[depth] for depth in depths]
        if step.action.waits:
            own = State()
            waiting.append(own)
        yield micro_batch, Handover(own, above)
