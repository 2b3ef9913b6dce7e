"""Call verl's own loss function on rlpack's outputs, and know what may be assumed of it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from verl.utils.py_functional import append_to_dict
from verl.utils.tensordict_utils import index_select_tensor_dict
from verl.workers.utils.losses import ppo_loss, sft_loss, value_loss

from rlpack.packing.arrays import Ints, boundaries, ranges, upload
from rlpack.packing.ragged import Ragged

# The tests hold verl to both claims, for each of these values of `policy_loss.loss_mode`.
PLAIN_POLICY_LOSSES = frozenset(
    {"vanilla", "dppo_tv", "dppo_kl", "gspo", "sapo", "gpg", "cispo", "dro"}
)
"""Each is a sum over samples, which does not depend on how they are batched."""
ADVANTAGE_WEIGHTED_LOSSES = PLAIN_POLICY_LOSSES - {"dro"}
"""Under each, a sample with no advantage has no loss and no gradient."""


def is_sft(loss_function: Any) -> bool:
    """Whether this is the loss of verl's supervised trainer."""
    return getattr(loss_function, "func", None) is sft_loss


def why_batched(loss_function: Any) -> str | None:
    """The setting under which a sample's loss may depend on its micro-batch, if there is one."""
    if is_sft(loss_function):
        return None
    function = getattr(loss_function, "func", loss_function)
    if function not in (ppo_loss, value_loss):
        return f"the loss function {getattr(function, '__name__', type(function).__name__)}"
    config = loss_function.keywords["config"]
    if function is ppo_loss and _mode(config) not in PLAIN_POLICY_LOSSES:
        return f"policy_loss.loss_mode={_mode(config)}"
    # It then divides by the longest response in the micro-batch.
    if config.loss_agg_mode == "seq-mean-token-sum-norm" and config.loss_scale_factor is None:
        return "seq-mean-token-sum-norm without a loss_scale_factor"
    return None


def actor_config_of(loss_function: Any) -> Any:
    """The settings of verl's own policy loss. None for any other loss."""
    is_verls = getattr(loss_function, "func", None) is ppo_loss
    return loss_function.keywords["config"] if is_verls else None


def needs_only_advantages(actor_config: Any) -> bool:
    """Whether an update may leave out the samples that have no advantage."""
    if actor_config.use_kl_loss or actor_config.entropy_coeff or actor_config.calculate_entropy:
        return False
    return _mode(actor_config) in ADVANTAGE_WEIGHTED_LOSSES


def _mode(actor_config: Any) -> str:
    return actor_config.policy_loss.get("loss_mode", "vanilla")


def model_output(names: Sequence[str], outputs: Tensor, lengths: Ints) -> dict[str, Tensor]:
    """verl's jagged form of [outputs, tokens], in which entry t is for token t + 1."""
    ragged = Ragged(lengths, offsets=torch.from_numpy(boundaries(lengths)))
    return {name: ragged.restore(outputs[kind].roll(-1)) for kind, name in enumerate(names)}


class VerlLoss(NamedTuple):
    """A loss function, and the batch that it reads its other inputs from."""

    function: Callable[..., tuple[Tensor, dict[str, Any]]]
    data: Any
    ragged: Ragged
    names: Sequence[str]
    """Of the outputs that it gets."""
    dp_group: Any

    def of_samples(self, samples: Ints, outputs: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """The loss and the metrics of some samples, from [outputs, all their tokens]."""
        data = index_select_tensor_dict(self.data, torch.from_numpy(samples))
        return self.function(
            model_output=model_output(self.names, outputs, self.ragged.lengths[samples]),
            data=data.to(outputs.device),
            dp_group=self.dp_group,
        )

    def of_batches(
        self, micro_batches: Sequence[Ints], outputs: Tensor
    ) -> tuple[Tensor, dict[str, Any]]:
        """A loss for each micro-batch and the metrics of all, from [outputs, N]."""
        losses = []
        all_metrics: dict[str, Any] = {}
        for samples in micro_batches:
            tokens = ranges(self.ragged.starts[samples], self.ragged.lengths[samples])
            loss, metrics = self.of_samples(samples, outputs[:, upload(tokens, outputs.device)])
            losses.append(loss)
            append_to_dict(all_metrics, metrics)
        return torch.stack(losses), all_metrics

    def without(self, skipped: np.ndarray) -> "VerlLoss":
        """The same loss, whose metrics pass over the samples that are true in [B] `skipped`."""
        data = self.data.copy()
        mask = data["response_mask"]
        data["response_mask"] = mask * upload(~skipped, mask.device)[:, None]
        return self._replace(data=data)
