"""The recurrences on a GPU, by the kernels of flash-linear-attention."""

import torch
from torch import Tensor

from rlpack.ops.recurrence.kernel import Operands, Sequences
from rlpack.packing.arrays import boundaries, upload


def scan(
    operands: Operands, sequences: Sequences, initial: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """See `Scan`."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.simple_gla import chunk_simple_gla

    if "bounds" not in sequences.kernel_state:
        bounds = boundaries(sequences.lengths)
        # The kernels cache what they derive from these very tensors.
        sequences.kernel_state["bounds"] = {
            "cu_seqlens": upload(bounds, sequences.device),
            "cu_seqlens_cpu": torch.from_numpy(bounds),
        }
    options = {"initial_state": initial, "output_final_state": sequences.needs_states}
    options |= sequences.kernel_state["bounds"]

    query, key, value, log_decay, beta = operands
    heads_per_key = value.shape[1] // key.shape[1]
    if heads_per_key > 1:
        query, key = (x.repeat_interleave(heads_per_key, dim=1) for x in (query, key))
    batch = [x[None] for x in (query.to(value.dtype), key.to(value.dtype), value, log_decay)]
    if beta is None:
        out, states = chunk_simple_gla(*batch, scale=1.0, **options)
    else:
        out, states = chunk_gated_delta_rule(
            *batch, beta[None], use_qk_l2norm_in_kernel=True, **options
        )
    return out[0], states
