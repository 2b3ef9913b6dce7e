"""The actor and the critic: a Megatron model that takes whole mini-batches.

Every rank is given the same mini-batch and derives the same plan from it, runs its own
micro-batches through Megatron's schedule, and receives the whole result.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from torch import Tensor, nn

from rlpack.actor import export, families, hub, mapping
from rlpack.actor.forward import Loss, hidden_states
from rlpack.actor.model import build_chunks
from rlpack.actor.moe import RouterBalance
from rlpack.actor.options import Build
from rlpack.actor.parallel import current_device, join
from rlpack.actor.schedule import run_schedule
from rlpack.ops.head import Head, LogProbs
from rlpack.ops.layers import recompute_cheap_outputs
from rlpack.ops.scoring import Scores, TokenLoss, score_tokens, score_values, spread
from rlpack.packing.batch import Batch, MicroBatch, Request
from rlpack.packing.planner import Plan


class PackedModel(nn.Module):
    outputs: ClassVar[int]

    def __init__(self, config: Any, **options: Any) -> None:
        """A model of this Hugging Face config, awaiting `load_weights`. `options` are the fields of Build."""
        super().__init__()
        self.config, self.build = config, Build(**options)
        self.build.check(config)
        self.packing = self.build.packing(config)
        self.folder: Path | None = None
        join(self.build.parallel)
        self.chunks = build_chunks(config, self.build, critic=isinstance(self, Critic))
        self.stages = nn.ModuleList(self.chunks)
        self.wrapped: list[Any] = self.chunks
        """What the schedule runs. An Optimizer puts Megatron's DDP here."""
        self.routers = RouterBalance(self.chunks) if families.expert_count(config) else None
        self.last_plan: Plan | None = None

    @classmethod
    def from_pretrained(cls, name_or_folder: str | Path, **options: Any) -> Self:
        """Load a Hugging Face checkpoint. It needs no launcher and no set-up call."""
        folder = families.model_folder(name_or_folder)
        config = families.read_config(folder)
        checkpoint = hub.Checkpoint(folder, config)
        model = cls(config, **options)
        model.load_weights(checkpoint)
        model.folder = folder
        return model

    @property
    def model(self) -> Any:
        """This rank's Megatron GPTModel; the first chunk, in an interleaved pipeline."""
        return self.chunks[0]

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        mapping.load(self.chunks, weights, self.config.vocab_size)

    def export(
        self,
        format: str | None = None,
        *,
        dtype: torch.dtype | None = None,
        bucket_bytes: int = export.BUCKET_BYTES,
    ) -> Iterator[export.Bucket]:
        """Stream copies of the weights under Hugging Face names. Every rank must iterate, and gets them all.

        `format` quantises the layers' matrices, and `dtype` casts the rest.
        """
        return export.buckets(
            mapping.shards(self.chunks), self.config.vocab_size, format, dtype, bucket_bytes
        )

    def save_pretrained(
        self, folder: str | Path, format: str | None = None, *, dtype: torch.dtype | None = None
    ) -> None:
        """Write a Hugging Face folder, with the tokenizer that came with the model. Every rank must call it."""
        dtype, folder = dtype or self.build.dtype, Path(folder)
        buckets = self.export(
            format and hub.weight_format(format), dtype=dtype, bucket_bytes=hub.FILE_BYTES
        )
        failure: list[OSError | None] = [None]
        if dist.get_rank() == 0:
            try:
                hub.save(folder, buckets, self.config, dtype, format, self.folder)
            except OSError as error:
                failure[0] = error
        deque(
            buckets, maxlen=0
        )  # the other ranks, and the first if it failed, still join every collective
        dist.broadcast_object_list(failure)
        if failure[0] is not None:
            raise failure[0]

    def gradients(self) -> dict[str, Tensor]:
        """Gradients under Hugging Face names, not reduced over ranks: for that, see `Optimizer.gradients`."""
        pick = lambda p: getattr(p, "main_grad", torch.zeros_like(p) if p.grad is None else p.grad)  # noqa: E731
        whole = export.buckets(
            mapping.shards(self.chunks, pick), self.config.vocab_size, check_finite=False
        )
        return {
            name: cast(Tensor, gradient) for bucket in whole for name, gradient in bucket.items()
        }

    def router_counts(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """[layers, experts]: how often each expert is chosen by the batch's real tokens."""
        if self.routers is None:
            raise ValueError(f"{self.config.model_type} is dense: it has no routers")
        self.routers.counts = counts = self.routers.zeros()
        try:
            with torch.no_grad():
                self._run(input_ids, attention_mask, torch.zeros_like(input_ids))
        finally:
            self.routers.counts = None
        dist.all_reduce(counts)
        return counts

    def _score(
        self, hidden: Tensor, weight: Tensor, micro: MicroBatch, loss_fn: TokenLoss | None
    ) -> Scores:
        raise NotImplementedError

    def _run(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        response_mask: Tensor | None,
        temperature: float | Tensor = 1.0,
        loss_fn: TokenLoss | None = None,
        fields: Mapping[str, Tensor] | None = None,
    ) -> list[Tensor]:
        """The total loss, then each output in the input's form. With a loss, the backward pass runs too."""
        parallel, device = self.build.parallel, current_device()
        batch = Batch(input_ids, attention_mask, self.packing, self.config.vocab_size)
        request = Request.of(batch.ragged, response_mask, temperature, fields)
        self.last_plan = plan = batch.plan(
            mpu.get_data_parallel_world_size(), parallel.pp if parallel.vpp > 1 else 1
        )
        mine = plan.ranks[mpu.get_data_parallel_rank()]
        tokens, values = [np.zeros(0, np.int64)], [torch.zeros(self.outputs, 0, device=device)]
        loss, uncounted = (
            torch.zeros((), device=device),
            torch.zeros((), dtype=torch.int, device=device),
        )

        def step(micro_batches: Iterator[MicroBatch], model: nn.Module) -> tuple[Tensor, Any]:
            micro = next(micro_batches)
            with nullcontext() if self.build.uses_te else recompute_cheap_outputs():
                hidden, weight = hidden_states(model, micro.packed)
            if weight is None:
                return hidden, None
            scores = self._score(hidden, weight, micro, loss_fn)
            tokens.append(micro.tokens[scores.tokens])
            values.append(scores.values if scores.loss is None else scores.values.detach())
            output = uncounted.float() if scores.loss is None else scores.loss
            loss.add_(output.detach())
            return output, lambda output: (output, uncounted, {})

        cp_rank = mpu.get_context_parallel_rank()
        with torch.set_grad_enabled(
            loss_fn is not None or (torch.is_grad_enabled() and parallel.pp == 1)
        ):
            iterators = [batch.micro_batches(mine, request, device, cp_rank) for _ in self.wrapped]
            run_schedule(self.wrapped, step, iterators, len(mine), forward_only=loss_fn is None)
        groups = (
            mpu.get_data_parallel_group(with_context_parallel=True),
            mpu.get_pipeline_model_parallel_group(),
        )
        for group in groups:
            if loss_fn is not None and group.size() > 1:
                dist.all_reduce(loss, group=group)
        whole = spread(np.concatenate(tokens), torch.cat(values, 1), len(request.wanted), *groups)
        return [loss, *map(batch.ragged.restore, whole.to(input_ids.device).unbind())]


class Actor(PackedModel):
    outputs = 2

    def log_probs(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        response_mask: Tensor | None = None,
        *,
        temperature: float | Tensor = 1.0,
    ) -> LogProbs:
        """[B, S] or jagged: entry t is for token t given those before it, and 0 outside `response_mask`.

        Differentiable without a pipeline. A sample's first token has no log-prob, and gets 0.
        """
        return LogProbs(*self._run(input_ids, attention_mask, response_mask, temperature)[1:])

    forward = log_probs

    def backward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        response_mask: Tensor | None,
        loss_fn: TokenLoss,
        fields: Mapping[str, Tensor] | None = None,
        *,
        temperature: float | Tensor = 1.0,
        router_loss: float = 0.0,
    ) -> Loss:
        """Add the gradient of the sum of `loss_fn(log_probs, entropy, **fields)` over the response tokens.

        This is the fast way to train: one micro-batch is alive at a time, and the head needs three
        matrix products. `router_loss` weighs a mixture of experts' load-balancing loss, which
        costs one more forward pass. The results are detached.
        """
        if router_loss:
            counts = self.router_counts(input_ids, attention_mask)
            assert self.routers is not None
            self.routers.slopes = self.routers.slopes_for(counts, router_loss)
        try:
            return Loss(
                *self._run(input_ids, attention_mask, response_mask, temperature, loss_fn, fields)
            )
        finally:
            if self.routers:
                self.routers.slopes = None

    def _score(
        self, hidden: Tensor, weight: Tensor, micro: MicroBatch, loss_fn: TokenLoss | None
    ) -> Scores:
        group = mpu.get_tensor_model_parallel_group()
        head = Head(vocab_size=self.config.vocab_size, group=group, chunks=self.build.head_chunks)
        return score_tokens(hidden, weight, micro.packed, micro.request, head, loss_fn)


class Critic(PackedModel):
    """The same trunk under a value head, which starts at zero unless the checkpoint has `score.weight`."""

    outputs = 1

    def values(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        response_mask: Tensor | None = None,
    ) -> Tensor:
        """Entry t is the value of the state before token t, and 0 outside `response_mask`."""
        return self._run(input_ids, attention_mask, response_mask)[1]

    forward = values

    def backward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        response_mask: Tensor | None,
        loss_fn: TokenLoss,
        fields: Mapping[str, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Add the gradient of the sum of `loss_fn(values, **fields)`. Returns that sum and the values."""
        loss, values = self._run(input_ids, attention_mask, response_mask, 1.0, loss_fn, fields)
        return loss, values

    def _score(
        self, hidden: Tensor, weight: Tensor, micro: MicroBatch, loss_fn: TokenLoss | None
    ) -> Scores:
        return score_values(hidden, weight, micro.packed, micro.request, loss_fn)
