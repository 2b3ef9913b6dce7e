"""Choose each sample's next token, and notice when it has written a stop string."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpack.rollout.engine import Job, Sampling


def random_numbers(jobs: Sequence[Job], count: int) -> Tensor:
    """[jobs, count], uniform in [0, 1), each row from its own seed."""
    rows = [np.random.default_rng(job.seed).random(count) for job in jobs]
    return torch.from_numpy(np.stack(rows))


def choose(logits: Tensor, uniform: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """[n] tokens and their log-probs, by inverting each row's distribution at its own number."""
    log_probs = (logits.float() / (sampling.temperature or 1)).log_softmax(-1)
    if sampling.temperature == 0:
        chosen_log_probs, chosen = log_probs.max(-1)
        return chosen, chosen_log_probs
    if not sampling.truncates:
        return _draw(log_probs, uniform)

    count = min(sampling.top_k or logits.shape[-1], logits.shape[-1])
    likeliest, tokens = log_probs.topk(count)
    probabilities = likeliest.exp()
    likelier_together = probabilities.cumsum(-1) - probabilities
    if sampling.top_p < 1:
        likeliest = likeliest.masked_fill(likelier_together > sampling.top_p, -torch.inf)
    places, chosen_log_probs = _draw(likeliest.log_softmax(-1), uniform)
    return tokens.gather(1, places[:, None])[:, 0], chosen_log_probs


def _draw(log_probs: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    cumulative = log_probs.exp().cumsum(-1, dtype=torch.float64)
    # Rounding leaves the total a little off 1.
    targets = uniform[:, None] * cumulative[:, -1:]
    chosen = torch.searchsorted(cumulative, targets, right=True)
    chosen.clamp_(max=log_probs.shape[-1] - 1)
    return chosen[:, 0], log_probs.gather(1, chosen)[:, 0]


def ends_in_stop_string(tokenizer: Any, tokens: Tensor, strings: Sequence[str]) -> Tensor:
    """[n]: whether the last of each row's tokens [n, so far] has completed one of the strings."""
    # A token holds at least one byte. One more keeps a leading space from being dropped.
    tail = 1 + max(len(string.encode()) for string in strings)
    texts = tokenizer.batch_decode(tokens[:, -tail:].tolist(), clean_up_tokenization_spaces=False)
    found = [any(string in text for string in strings) for text in texts]
    return torch.tensor(found, device=tokens.device)
