"""The recurrences in plain torch, on any device: matrix products over chunks of rows.

Within a chunk that starts from the state S, let a_i be the product of the decays up to row i, and
D_ij = a_i / a_j for j <= i. With u_j for what row j writes under its key:

    out = (a Q) S + (Q K^T * D) U            S' = a_last S + (D_last K)^T U

Mamba 2 writes its values. The delta rule writes what its key does not hold yet, which depends on
the earlier rows' writes. That is a triangular system, with L the part of K K^T * D under the
diagonal:

    (I + beta L) U = beta (V - (a K) S)

Sequences go side by side, a chunk each in a step, and drop out as they end.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlpack.ops.recurrence.kernel import Operands, Sequences
from rlpack.packing.arrays import Gather, boundaries, ranges

CHUNK_ROWS = 64
NORM_EPSILON = 1e-6
FORGOTTEN = -30.0
"""A log-decay below this counts as complete. Its products would be subnormal, and slow on a CPU."""


class Chunks(NamedTuple):
    """The rows as [chunks, size], step after step. Padding reads as 0, which changes no state."""

    size: int
    counts: list[int]
    """The sequences that are left in each step."""
    padded: Gather
    unpadded: Gather


def scan(
    operands: Operands, sequences: Sequences, initial: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """See `Scan`."""
    if "chunks" not in sequences.kernel_state:
        sequences.kernel_state["chunks"] = _chunks_of(sequences)
    chunks = sequences.kernel_state["chunks"]
    dtype = torch.promote_types(operands.value.dtype, torch.float32)
    key_heads = operands.key.shape[1]

    def in_steps(x: Tensor) -> tuple[Tensor, ...]:
        """[sequences, key heads, heads of a key or 1, size, width] for each step."""
        grouped = chunks.padded(x).to(dtype).unflatten(1, (key_heads, -1))
        grouped = grouped.view(-1, chunks.size, *grouped.shape[1:3], x[0, 0].numel())
        return grouped.permute(0, 2, 3, 1, 4).split(chunks.counts)

    steps = zip(*(in_steps(x) for x in operands if x is not None), strict=True)
    state = None if initial is None else initial.to(dtype).unflatten(1, (key_heads, -1))
    outs = []
    finals = []
    for step, going_on in zip(steps, [*chunks.counts[1:], 0], strict=True):
        needs_state = going_on > 0 or sequences.needs_states
        out, state = _chunk(Operands(*step), state, needs_state)
        outs.append(out.permute(0, 3, 1, 2, 4))
        if state is not None and going_on < len(state):
            state, ended = state.split([going_on, len(state) - going_on])
            finals.append(ended)

    out = chunks.unpadded(torch.cat(outs).view(-1, *operands.value.shape[1:]))
    states = torch.cat(finals[::-1]).flatten(1, 2) if sequences.needs_states else None
    return out.to(operands.value.dtype), states


def _chunks_of(sequences: Sequences) -> Chunks:
    lengths = sequences.lengths
    size = min(CHUNK_ROWS, int(lengths[0]))
    step_starts = np.arange(0, lengths[0], size)
    counts = (lengths > step_starts[:, None]).sum(1)
    steps, offsets = np.divmod(ranges(np.zeros_like(lengths), lengths), size)
    sequence_of_row = np.arange(len(lengths)).repeat(lengths)
    places = (boundaries(counts)[steps] + sequence_of_row) * size + offsets
    rows = np.full(counts.sum() * size, -1)
    rows[places] = np.arange(len(places))
    device = sequences.device
    return Chunks(size, counts.tolist(), Gather(rows, device), Gather(places, device))


def _chunk(
    operands: Operands, state: Tensor | None, needs_state: bool
) -> tuple[Tensor, Tensor | None]:
    """One step of the formulas above. A `state` of None is all zeros."""
    query, key, value, log_decay, beta = operands
    query, key, value = (x.contiguous() for x in (query, key, value))
    since_start, between = _decays(log_decay)
    written = value
    if beta is not None:
        query = _of_length(query, query.shape[-1] ** -0.5)
        key = _of_length(key, 1.0)
        missing = value if state is None else value.addcmul(since_start, key @ state, value=-1)
        system = (key @ key.mT) * (beta * between)
        weights = torch.diag_embed(beta[..., 0])
        # The solver reads neither the diagonal nor what is above it.
        mixing = torch.linalg.solve_triangular(system, weights, upper=False, unitriangular=True)
        written = mixing @ missing

    out = ((query @ key.mT) * between) @ written
    if state is not None:
        out = out.addcmul(since_start, query @ state)
    if not needs_state:
        return out, None
    added = key.mT @ (between[..., -1, :, None] * written)
    return out, added if state is None else added.addcmul(since_start[..., -1:, :], state)


def _decays(log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """a [..., size, 1] and D [..., size, size], from [..., size, 1]."""
    # Differences of long sums would lose their digits in fp32.
    sums = log_decay.double().cumsum(-2)
    differences = (sums - sums.mT).to(log_decay.dtype).tril()
    return _exp(sums.to(log_decay.dtype)), _exp(differences).tril()


def _exp(log_decay: Tensor) -> Tensor:
    return torch.nn.functional.threshold(log_decay, FORGOTTEN, -torch.inf).exp()


def _of_length(x: Tensor, length: float) -> Tensor:
    return x * (length * (x.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt())
