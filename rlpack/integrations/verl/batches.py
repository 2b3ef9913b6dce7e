"""A rank's share of a batch, in place of the `forward_backward_batch` of verl's engines.

verl cuts a share into micro-batches of whole samples. rlpack cuts its prefix tree into pieces, and
calls verl's loss function on each sample once that sample's outputs are known.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from verl.utils.metric import Metric
from verl.utils.tensordict_utils import assign_non_tensor, get_non_tensor_data
from verl.workers.engine.utils import prepare_micro_batches

from rlpack.errors import UnsupportedError
from rlpack.integrations.notices import first_that_holds, say
from rlpack.integrations.verl import losses
from rlpack.integrations.verl.engine import Engine
from rlpack.integrations.verl.samples import Samples
from rlpack.ops.loss_checks import slopes_of
from rlpack.ops.objective import KnownSlopes, MetricSums
from rlpack.packing.arrays import Ints
from rlpack.packing.batch import Work
from rlpack.packing.ranks import from_every_rank
from rlpack.packing.schedule import FORWARD_SHARE

# Options of a batch under which verl needs more of the logits than log-probs and entropy.
LOGIT_OPTIONS = (
    "calculate_sum_pi_squared",
    "distillation_use_topk",
    "distillation_only",
    "score_centering",
)
FELL_BACK = "rlpack/fell_back"


def forward_backward_batch(
    kind: type[Engine],
    skip_samples: bool,
    original: Callable[..., Any],
    verl_engine: Any,
    data: Any,
    loss_function: Any,
    forward_only: bool = False,
) -> dict[str, Any]:
    """verl's method, after the kind of engine, rlpack's own option and verl's original."""
    tokens = len(data["input_ids"].values())
    try:
        share = _Share(_agreed_engine(kind, verl_engine, data), data, loss_function)
        result = share.forward() if forward_only else share.update(skip_samples)
        figures = {"rlpack/rows": share.rows, FELL_BACK: 0}
    except _FallBack as reason:
        say(f"verl computes every token by itself, because of {reason}")
        result = original(verl_engine, data, loss_function, forward_only)
        figures = {"rlpack/rows": tokens, FELL_BACK: 1}

    # verl's SFT trainer would log these without reducing them.
    if not forward_only and "metrics" in result and not losses.is_sft(loss_function):
        for name, value in {"rlpack/tokens": tokens, **figures}.items():
            result["metrics"][name] = Metric("mean", value)
    return result


class _FallBack(Exception):
    """All ranks leave this batch to verl. They raise it together, before anything has changed."""


def _agreed_engine(kind: type[Engine], verl_engine: Any, data: Any) -> Engine:
    reasons = {f"{name}=True": get_non_tensor_data(data, name, False) for name in LOGIT_OPTIONS}
    reason = first_that_holds(reasons)
    try:
        engine = None if reason else kind(verl_engine)
    except UnsupportedError as error:
        reason = str(error)
    if any(data.get_non_tensor("multi_modal_inputs", None) or ()):
        reason = "input that is not text"

    # Ranks differ in their samples, and pipeline stages in their layers.
    everyone = from_every_rank(reason)
    if any(everyone):
        raise _FallBack(next(filter(None, everyone)))
    assert engine is not None
    return engine


class _Share:
    """One call on one rank."""

    def __init__(self, engine: Engine, data: Any, loss_function: Any) -> None:
        self._engine = engine
        self._data = data
        self._samples = Samples.of(data)
        self.rows = 0
        """How many the latest pass computed."""

        self._names = ["values"] if engine.is_critic else ["log_probs"]
        if not engine.is_critic and get_non_tensor_data(data, "calculate_entropy", False):
            self._names.append("entropy")
        self._dp_group = engine.verl.get_data_parallel_group()
        self._loss = losses.VerlLoss(
            loss_function, data, self._samples.ragged, self._names, self._dp_group
        )
        self._why_batched = None if loss_function is None else losses.why_batched(loss_function)
        self._add_normalisers()

    def forward(self) -> dict[str, Any]:
        """Outputs, and a loss if there is a function for it."""
        return self._result(self._engine.run(self._plan(training=False), None))

    def update(self, skip_samples: bool) -> dict[str, Any]:
        """Add the gradient."""
        if self._why_batched:
            return self._update_in_two_passes()
        actor_config = losses.actor_config_of(self._loss.function)
        if skip_samples and actor_config is not None and "entropy" not in self._names:
            self._skip_if_allowed(actor_config)
        work = self._plan(training=True)
        scale = self._engine.loss_scale(work)

        def sample_loss(samples: Ints, outputs: Tensor) -> tuple[Tensor, MetricSums]:
            loss, _ = self._loss.of_samples(samples, outputs)
            return scale * loss, MetricSums()

        return self._result(self._engine.run(work, sample_loss))

    def _skip_if_allowed(self, actor_config: Any) -> None:
        if not losses.needs_only_advantages(actor_config):
            return
        say(
            "the update skips samples with no advantage, so actor/ppo_kl, actor/pg_clipfrac, "
            "actor/pg_clipfrac_lower and actor/old_logprobs_mismatch_count cover only the others; "
            "external_lib=rlpack.integrations.verl.every_sample computes them all"
        )
        self._samples = self._samples.with_advantage()
        self._loss = self._loss.without(~self._samples.has_wanted)

    def _update_in_two_passes(self) -> dict[str, Any]:
        """All outputs, then the loss on verl's own micro-batches, then a pass along its slopes."""
        work = self._plan(training=True)
        counts = torch.tensor([self.rows, len(self._samples.ids)], device=self._engine.device)
        dist.all_reduce(counts)
        all_rows, all_tokens = counts.tolist()
        if (1 + FORWARD_SHARE) * all_rows > all_tokens:
            raise _FallBack(f"{self._why_batched}, on batches that share too little")
        say(f"the update takes one more forward pass, because of {self._why_batched}")

        outputs = self._engine.run(self._plan(training=False), None).requires_grad_()
        with torch.enable_grad():
            each_loss, metrics = self._loss.of_batches(self._micro_batches(), outputs)
            slopes = slopes_of(self._engine.loss_scale(work) * each_loss.sum(), outputs)
        request = replace(work.request, fields={"slopes": slopes.T})
        self._engine.run(replace(work, request=request), KnownSlopes())
        return self._in_verls_form(outputs.detach(), each_loss.tolist(), metrics)

    def _add_normalisers(self) -> None:
        """What verl's engines put in a batch for the loss function."""
        loss_mask = self._data["loss_mask"]
        tokens = (loss_mask.values() if loss_mask.is_nested else loss_mask).sum()
        tokens = tokens.to(self._engine.device)
        dist.all_reduce(tokens, group=self._dp_group)
        assign_non_tensor(
            self._data,
            batch_num_tokens=tokens.item(),
            dp_size=self._engine.verl.get_data_parallel_size(),
            sp_size=self._engine.sequence_ranks,
        )

    def _plan(self, training: bool) -> Work:
        packing = self._engine.packing(self._budget())
        work = self._samples.batch(packing).work(self._samples.request(), training)
        self.rows = sum(packing.rows(step.piece) for step in work.steps if not step.action.resumes)
        return work

    def _budget(self) -> int:
        """verl's for a rank, or else the tokens that its largest micro-batch would have there."""
        if get_non_tensor_data(self._data, "use_dynamic_bsz", True):
            return self._data["max_token_len_per_gpu"]
        lengths = self._samples.ragged.lengths
        largest = max(int(lengths[samples].sum()) for samples in self._fixed_micro_batches())
        return -(-largest // self._engine.sequence_ranks)

    def _fixed_micro_batches(self) -> list[Ints]:
        group_size = get_non_tensor_data(self._data, "force_group_size", 1)
        size = self._data["micro_batch_size_per_gpu"] * group_size
        return np.split(np.arange(len(self._data)), range(size, len(self._data), size))

    def _micro_batches(self) -> list[Ints]:
        """The samples that the loss function gets together."""
        if not self._why_batched:
            return [np.arange(len(self._data))]
        multiple = self._engine.packing(self._budget()).step_multiple
        _, chosen = prepare_micro_batches(self._data, self._dp_group, multiple)
        return self._fixed_micro_batches() if chosen is None else list(map(np.array, chosen))

    def _result(self, outputs: Tensor) -> dict[str, Any]:
        if self._loss.function is None:
            return self._in_verls_form(outputs, [1.0], {})  # verl's own stand-in for a loss
        each_loss, metrics = self._loss.of_batches(self._micro_batches(), outputs)
        return self._in_verls_form(outputs, each_loss.tolist(), metrics)

    def _in_verls_form(
        self, outputs: Tensor, each_loss: list[float], metrics: dict[str, Any]
    ) -> dict[str, Any]:
        if not self._engine.has_outputs():
            return {}
        output = losses.model_output(self._names, outputs, self._samples.ragged.lengths)
        return {"model_output": output, "loss": each_loss, "metrics": metrics}
