"""A loss on all of a batch's wanted tokens at once.

It says whether a loss may run in chunks. If not, it gives the slopes for a second pass to follow.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rlpack.errors import InputError
from rlpack.ops import loss_checks
from rlpack.ops.objective import MetricSums, Objective
from rlpack.ops.scoring import sum_over_samples
from rlpack.packing.arrays import Ints, upload
from rlpack.packing.request import Request


class WholeLoss:
    """An objective with its inputs. Its methods take outputs as [outputs, N], for all tokens.

    Args:
        objective: The loss.
        request: For the batch's N tokens.
        starts: [B + 1]: each sample's first token, then N.
        device: Where the outputs will be.
    """

    def __init__(
        self, objective: Objective, request: Request, starts: Ints, device: torch.device
    ) -> None:
        wanted = np.flatnonzero(request.wanted)
        self._objective = objective
        self._request = request
        self._places = upload(wanted, device)
        self._fields = request.select(wanted, device).fields
        self._sample_starts = wanted.searchsorted(starts)

    def seems_per_token(self, kinds: int) -> bool:
        """Whether, on made-up outputs of this many kinds, no token changes another's loss.

        Raises:
            InputError: The loss has the wrong shape, or trains a tensor of its own.
        """
        trial = loss_checks.made_up_outputs(kinds, len(self._places), self._places.device)
        try:
            return loss_checks.is_per_token(self._objective, trial, self._fields)
        except InputError:
            raise
        except Exception:  # perhaps only on made-up values; if not, it raises again on real ones
            return False

    def confirm_per_token(self, outputs: Tensor, total: Tensor | None) -> None:
        """Raise an `InputError` if real outputs, and the chunks' total, show that one does."""
        wanted = outputs[:, self._places]
        if not loss_checks.is_per_token(self._objective, wanted, self._fields, total):
            raise InputError(
                f"loss_fn ties a token's loss to other tokens. {loss_checks.OTHER_FORM}"
            )

    @torch.enable_grad()
    def slopes(self, outputs: Tensor) -> tuple[Tensor, MetricSums, Request]:
        """The loss, its metrics, and a request under which `KnownSlopes` has its gradient."""
        wanted = outputs.detach()[:, self._places].requires_grad_()
        metrics = MetricSums()
        if self._objective.whole_samples:
            loss, metrics = sum_over_samples(
                self._objective, wanted, self._fields, self._sample_starts
            )
            wanted_slopes = loss_checks.slopes_of(loss, wanted)
        else:
            losses, wanted_slopes = loss_checks.evaluate_whole(
                self._objective, wanted, self._fields
            )
            loss = losses.sum()
        slopes = torch.zeros_like(outputs).index_copy(1, self._places, wanted_slopes)
        return loss.detach(), metrics, replace(self._request, fields={"slopes": slopes.T})
