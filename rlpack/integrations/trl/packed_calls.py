"""Turn TRL's calls of a model on padded samples into calls on one packed row.

TRL's own chunked head scores that row. So all that it knows of heads still holds: logit scales and
caps, an fp32 head, `modules_to_save`, and the extra outputs that its metrics need.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlpack.errors import UnsupportedError
from rlpack.integrations.notices import say
from rlpack.integrations.transformers.checking import Accepted, accept, language_model
from rlpack.integrations.transformers.packed_attention import PackedAttention
from rlpack.models.sharing import Part
from rlpack.models.transformers_traits import recurrent_layer_count
from rlpack.ops.patching import replaced
from rlpack.packing.arrays import upload
from rlpack.packing.batch import Batch, MicroBatch
from rlpack.packing.ragged import Ragged
from rlpack.packing.request import Request
from rlpack.packing.schedule import Packing
from rlpack.packing.spec import Spec

SPEC = Spec(recipe="none")
NO_LABEL = -100
TEXT_INPUTS = frozenset(
    {"input_ids", "attention_mask", "labels", "fused_lm_head", "use_cache", "output_router_logits"}
)
TOKEN_OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "label_mask")


class PackedCalls:
    """Whether a run's calls are packed. Once one cannot be, none is for the rest of the run."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.is_on = True

    def fall_back(self, reason: str) -> None:
        """Leave the run to stock TRL."""
        if self.is_on:
            say(f"this run is stock TRL's, with no shared prefixes, because of {reason}")
        self.is_on = False

    def accept(self, model: nn.Module) -> Accepted | None:
        """Check a model, or fall back. The first time takes every rank of a sharded one."""
        if not self.is_on:
            return None
        lm = language_model(model)
        has_rope = getattr(lm.config.get_text_config(), "rope_parameters", None)
        if not (has_rope or recurrent_layer_count(lm)):  # a hybrid may have no positions at all
            self.fall_back("positions other than RoPE, for which TRL counts the padding too")
            return None
        try:
            accepted = accept(model, lm, SPEC, self._device, Part.ATTENTION)
        except UnsupportedError as error:
            self.fall_back(f"this: {error}")
            return None
        dropout = accepted.dropout(active_only=False)
        if dropout is not None:
            self.fall_back(f"{dropout}; disable_dropout=True or a rate of 0 avoids that")
            return None
        return accepted

    @contextlib.contextmanager
    def of(self, *models: nn.Module | None) -> Iterator[None]:
        """Pack the calls of these models within the block."""
        with contextlib.ExitStack() as stack:
            for model in models:
                accepted = None if model is None else self.accept(model)
                if model is not None and accepted is not None:
                    lm = language_model(model)
                    packed_forward = partial(self._call, lm.forward, accepted)
                    stack.enter_context(replaced(lm, "forward", packed_forward))
            yield

    def _call(self, forward: Callable[..., Any], accepted: Accepted, **inputs: Any) -> Any:
        given = {name: value for name, value in inputs.items() if value is not None}
        others = sorted(given.keys() - TEXT_INPUTS)
        if others:
            self.fall_back(f"the model's input {', '.join(others)}")
        if not self.is_on or not given.get("fused_lm_head"):
            return forward(**inputs)
        return _packed_call(forward, accepted, given)


def packed_rows(accepted: Accepted, input_ids: Tensor, attention_mask: Tensor) -> int:
    """The most rows that a call on these samples takes."""
    ragged = Ragged.of(input_ids, attention_mask)
    batch = _batch(accepted, ragged, input_ids, trim=False)
    return batch.packing.rows(batch.as_one_piece(ragged.predicted(None)))


def _batch(accepted: Accepted, ragged: Ragged, input_ids: Tensor, trim: bool) -> Batch:
    cost = accepted.cost.on_device(input_ids.device.type != "cpu")
    ids = ragged.ids(input_ids).astype(np.int64, copy=False)
    return Batch(ids, ragged.lengths, Packing(spec=SPEC, cost=cost, trim=trim))


def _packed_call(forward: Callable[..., Any], accepted: Accepted, inputs: dict[str, Any]) -> Any:
    input_ids = inputs["input_ids"]
    device = input_ids.device
    ragged = Ragged.of(input_ids, inputs["attention_mask"])
    has_router_loss = inputs.get("output_router_logits", False)
    batch = _batch(accepted, ragged, input_ids, trim=not has_router_loss)
    micro_batch = batch.at_once(Request.of(ragged, inputs["labels"] != NO_LABEL), device)

    attention = PackedAttention(micro_batch.packed)
    places = upload(micro_batch.targets.places, device)
    labels = torch.full_like(micro_batch.packed.input_ids, NO_LABEL)
    labels[0, places] = micro_batch.targets.labels
    with accepted.calling(attention) as model_inputs:
        packed_inputs = inputs | model_inputs | {"labels": None, "shift_labels": labels}
        if has_router_loss:  # which weighs each row by the mask
            packed_inputs["attention_mask"] = _tokens_in_each_row(micro_batch)
        output = forward(**packed_inputs)

    tokens = upload(micro_batch.targets.tokens, device)
    unpacked = {}
    for name in TOKEN_OUTPUTS:
        if name in output:
            rows = output[name][0].to(device)
            each_token = rows.new_zeros(len(batch.ids)).index_put((tokens,), rows[places])
            unpacked[name] = ragged.restore(each_token)[:, 1:]
    return type(output)(**unpacked, aux_loss=output.aux_loss)


def _tokens_in_each_row(micro_batch: MicroBatch) -> Tensor:
    index = micro_batch.packed.index
    return upload(np.bincount(index.places, minlength=index.total), micro_batch.packed.device)[None]
