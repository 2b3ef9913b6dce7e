"""From a packed batch's hidden states to per-token results, on the wanted rows only.

Token t is predicted from the row of token t - 1. Samples that share both rows share the
prediction, which is computed once.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch.distributed as dist
from torch import Tensor

from rlpack.ops.head import Head
from rlpack.packing.arrays import Ints, upload
from rlpack.packing.batch import Request
from rlpack.packing.packed import Packed

TokenLoss = Callable[..., Tensor]
"""(log_probs, entropy, **fields) -> each token's loss, or (values, **fields) for a critic. All are [n]."""


@dataclass(frozen=True, eq=False)
class Scores:
    tokens: Ints
    """[n]: the wanted tokens that this rank predicts."""
    values: Tensor
    """[k, n] in fp32: log-probs and entropy, or a critic's values."""
    loss: Tensor | None
    """The sum of their losses."""


def _predictions(packed: Packed, request: Request) -> tuple[Ints, Ints]:
    """This rank's wanted tokens, in row order, and the local row that predicts each."""
    tokens = np.flatnonzero(request.wanted)
    if packed.shared:
        tokens = tokens[packed.index.rows[tokens].argsort(kind="stable")]
    rank, rows = np.divmod(packed.index.places[tokens - 1], packed.shape[0] * packed.shape[1])
    return tokens[rank == packed.cp_rank], rows[rank == packed.cp_rank]


def _summed(loss_fn: TokenLoss, *values: Tensor, **fields: Tensor) -> Tensor:
    losses = loss_fn(*values, **fields)
    if losses.shape != values[0].shape:
        raise ValueError(
            f"loss_fn must return a loss for each of its {len(values[0])} tokens, got {losses.shape}"
        )
    return losses.sum()


def score_tokens(
    hidden: Tensor,
    weight: Tensor,
    packed: Packed,
    request: Request,
    head: Head,
    loss_fn: TokenLoss | None = None,
) -> Scores:
    """Log-probs and entropy from hidden [rows, H]. With `loss_fn`, only the loss is differentiable."""
    device = hidden.device
    tokens, rows = _predictions(packed, request)
    request = request.select(tokens, device)
    is_new = np.diff(packed.index.rows[tokens], prepend=-1) != 0
    if isinstance(request.temperature, Tensor) and request.temperature.dim():
        is_new[:] = True  # each token has its own temperature
    first, prediction = (
        np.append(np.flatnonzero(is_new), len(tokens)),
        upload(is_new.cumsum() - 1, device),
    )
    hidden = hidden.index_select(0, upload(rows[is_new], device))
    labels = packed.token_ids[upload(tokens[is_new], device)]
    if loss_fn is None:
        return Scores(
            tokens, head.log_probs(hidden, weight, labels, request.temperature)[:, prediction], None
        )

    def chunk_loss(log_probs: Tensor, entropy: Tensor, chunk: slice) -> Tensor:
        span = slice(first[chunk.start], first[chunk.stop])
        at = prediction[span] - chunk.start
        return _summed(
            loss_fn,
            log_probs[at],
            entropy[at],
            **{name: x[span] for name, x in request.fields.items()},
        )

    loss, values = head.fused_loss(hidden, weight, labels, request.temperature, chunk_loss)
    return Scores(tokens, values[:, prediction], loss)


def score_values(
    hidden: Tensor,
    weight: Tensor,
    packed: Packed,
    request: Request,
    loss_fn: TokenLoss | None = None,
) -> Scores:
    """A critic's value of the state before each wanted token, from hidden [rows, H] and weight [1, H]."""
    tokens, rows = _predictions(packed, request)
    values = weight.float() @ hidden.index_select(0, upload(rows, hidden.device)).float().T
    fields = request.select(tokens, hidden.device).fields
    return Scores(
        tokens, values, None if loss_fn is None else _summed(loss_fn, values[0], **fields)
    )


def spread(tokens: Ints, values: Tensor, count: int, *groups: dist.ProcessGroup) -> Tensor:
    """[k, count], 0 where no rank of the groups has a result. Gradients reach this rank's own results."""
    own = values.new_zeros(len(values), count).index_copy(1, upload(tokens, values.device), values)
    if all(group.size() == 1 for group in groups):
        return own
    everyone = own.detach().clone()
    for group in groups:
        dist.all_reduce(everyone, group=group)
    return everyone + (own - own.detach())
