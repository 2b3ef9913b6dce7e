"""Whether a loss is what it claims to be, found by trying it.

A loss that claims a term for each token may in truth tie tokens together, by a mean, a running
sum or its input's length. Run in chunks, its gradient would depend on the chunk size. One call on
all tokens defines the right result, and costs next to nothing beside the model. So it is compared
with calls on shuffled parts.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from rlpack.errors import InputError
from rlpack.ops.objective import Objective, Terms

# Far above fp32 rounding, and far below what training would notice.
TOLERANCE = 1e-4
# A sum over chunks and ranks is rounded many more times than one term.
SUM_TOLERANCE = 1e-3
# Where the shuffled tokens are cut, as shares of their number. The parts differ in size on purpose.
CUTS = (0.0, 0.03, 0.4, 1.0)
# Made-up log-probs and entropies lie within this of 0, as real ones mostly do.
MADE_UP_RANGE = 4.0

OTHER_FORM = (
    "Write it as an rlpack.SampleObjective, which is called on one whole sample at a time, and "
    "pass anything that is computed over the batch as a field"
)


class Evaluation(NamedTuple):
    """One call of a loss on n tokens."""

    losses: Tensor
    """[n], detached."""
    slopes: Tensor
    """[outputs, n]: the gradient of their sum."""


def checked_terms(objective: Objective, outputs: Tensor, fields: Mapping[str, Tensor]) -> Terms:
    """Call an objective on [outputs, n] values, and refuse a loss of the wrong shape."""
    # Copies, since a loss may change its arguments in place.
    own_outputs = [output.clone() for output in outputs]
    own_fields = {name: values.clone() for name, values in fields.items()}
    terms = objective.terms(*own_outputs, **own_fields)
    if not isinstance(terms, Terms):
        raise InputError(f"evaluate must return rlpack.Terms, got {type(terms).__name__}")
    found = tuple(terms.loss.shape) if isinstance(terms.loss, Tensor) else terms.loss
    count = outputs.shape[1]
    if objective.whole_samples and found != ():
        raise InputError(f"a SampleObjective must return one loss as a scalar tensor, got {found}")
    if not objective.whole_samples and found != (count,):
        raise InputError(
            f"loss_fn must return a loss for each of its {count} tokens, got {found}. "
            "For a loss over whole samples, write an rlpack.SampleObjective"
        )
    return terms


def slopes_of(loss: Tensor, outputs: Tensor) -> Tensor:
    """The gradient of a scalar in `outputs`, which is 0 if it does not depend on them."""
    if not loss.requires_grad:
        return torch.zeros_like(outputs)
    (slopes,) = torch.autograd.grad(loss, outputs, materialize_grads=True)
    return slopes


@torch.enable_grad()
def evaluate_whole(
    objective: Objective, outputs: Tensor, fields: Mapping[str, Tensor]
) -> Evaluation:
    """Call a loss once on all of [outputs, n].

    Raises:
        InputError: The loss has the wrong shape, or trains a tensor of its own.
    """
    outputs = outputs.detach().clone().requires_grad_()
    losses = checked_terms(objective, outputs, fields).loss
    _refuse_other_leaves(losses, outputs)
    return Evaluation(losses.detach(), slopes_of(losses.sum(), outputs))


def made_up_outputs(kinds: int, count: int, device: torch.device) -> Tensor:
    """[kinds, count] values to try a loss on before the model has run. Row 0 is negative."""
    generator = torch.Generator().manual_seed(0)
    outputs = MADE_UP_RANGE * torch.rand(kinds, count, generator=generator)
    outputs[0].neg_()
    return outputs.to(device)


def is_per_token(
    objective: Objective,
    outputs: Tensor,
    fields: Mapping[str, Tensor],
    total: Tensor | None = None,
) -> bool:
    """Whether the loss and its gradient, at these values, are the same however they are cut.

    Args:
        objective: A loss that claims a term for each token.
        outputs: [outputs, n].
        fields: [n, ...] each.
        total: What the loss added up to when it ran in chunks, if it has.

    Raises:
        InputError: The loss has the wrong shape, or trains a tensor of its own.
    """
    count = outputs.shape[1]
    if count == 0:
        return True
    whole = evaluate_whole(objective, outputs, fields)
    if total is not None:
        error = (total.detach() - whole.losses.sum()).abs()
        if error > SUM_TOLERANCE * whole.losses.abs().sum():
            return False

    order = torch.randperm(count, generator=torch.Generator().manual_seed(0)).to(outputs.device)
    edges = sorted({round(share * count) for share in CUTS})
    parts = []
    for start, stop in pairwise(edges):
        tokens = order[start:stop]
        part_fields = {name: values[tokens] for name, values in fields.items()}
        try:
            parts.append(evaluate_whole(objective, outputs[:, tokens], part_fields))
        except Exception:  # it ran on all tokens, so it needs them all
            return False
    losses = torch.cat([part.losses for part in parts])
    slopes = torch.cat([part.slopes for part in parts], dim=1)
    return _close(losses, whole.losses[order]) and _close(slopes, whole.slopes[:, order])


def _close(actual: Tensor, expected: Tensor) -> bool:
    finite = expected.isfinite()
    if not torch.equal(actual.isfinite(), finite):
        return False
    actual = actual.double().where(finite, 0)
    expected = expected.double().where(finite, 0)
    return bool((actual - expected).norm() <= TOLERANCE * expected.norm())


def _refuse_other_leaves(loss: Tensor, outputs: Tensor) -> None:
    """Only the model's outputs get a gradient, so anything else that wants one would lose it."""
    waiting = [loss.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if getattr(node, "variable", outputs) is not outputs:
            raise InputError(
                "loss_fn uses a tensor of its own that requires a gradient, which it would not "
                "get. Detach it, or call log_probs and run your loss's backward() yourself"
            )
        waiting.extend(source for source, _ in node.next_functions)
