"""What a layer can share: the one table behind every refusal and every fallback.

rlpack puts four things into a model, each of which is exact only for some layers:

- its *head* scores tokens from hidden states and one matrix;
- its *attention* runs samples that lie end to end in one row;
- *sharing* computes a common prefix once, which also takes rlpack's attention;
- *pieces* cut a batch anew, into other micro-batches than its caller would run.

A reader for each kind of model (a Hugging Face config, a Megatron module, a transformers module)
lists the traits that it finds. This module alone says what a trait rules out, and words the
refusal.
"""

from dataclasses import dataclass
from enum import Enum, Flag, auto

from rlpack.errors import UnsupportedError


class Part(Flag):
    """A part of rlpack that a model may rule out."""

    HEAD = auto()
    ATTENTION = auto()
    SHARING = auto()
    PIECES = auto()


class Trait(Enum):
    """Something about a model's layers, in a user's words, and the part that it rules out."""

    UNKNOWN_MODEL = "a forward pass that rlpack does not know", Part.HEAD | Part.ATTENTION

    OTHER_HEAD = "an LM head that is not a plain matrix", Part.HEAD
    CHANGED_LOGITS = "a head that changes its logits", Part.HEAD
    MULTI_TOKEN_PREDICTION = "multi-token prediction", Part.HEAD

    OTHER_LAYER = "a kind of layer that rlpack does not know", Part.ATTENTION
    OTHER_ATTENTION = "an attention of its own", Part.ATTENTION
    NOT_CAUSAL = "attention that is not causal", Part.ATTENTION
    SLIDING_WINDOW = "a sliding window", Part.ATTENTION
    ATTENTION_SINKS = "attention sinks", Part.ATTENTION
    CAPPED_ATTENTION = "soft-capped attention", Part.ATTENTION
    ATTENTION_DROPOUT = "attention dropout", Part.ATTENTION
    OTHER_POSITIONS = "positions that rlpack does not implement", Part.ATTENTION
    ROW_POSITIONS = "a layer that reads a token's position from its row", Part.ATTENTION
    MIXED_TOKENS = "tokens that affect each other outside attention", Part.ATTENTION
    OTHER_ADAPTER = "an adapter that does not treat each token by itself", Part.ATTENTION
    ROUTER_LOSS = "a router loss that rlpack would leave out", Part.ATTENTION

    # Under these, two copies of a token are not the same computation.
    DROPOUT = "dropout", Part.SHARING
    BATCH_ROUTING = "routing that depends on chance or on the other tokens", Part.SHARING
    RECOMPUTED_ROUTER = "router statistics that are computed again apart", Part.SHARING

    ROUTER_STATISTICS = "router statistics over each micro-batch", Part.PIECES

    def __init__(self, description: str, rules_out: Part) -> None:
        self.description = description
        self.rules_out = rules_out
        if Part.ATTENTION in rules_out:
            self.rules_out |= Part.SHARING


@dataclass(frozen=True)
class Obstacle:
    """A trait that a model has, and the setting or class that shows it."""

    trait: Trait
    evidence: str

    def __str__(self) -> str:
        return f"{self.trait.description} ({self.evidence})"


@dataclass(frozen=True)
class Support:
    """Which parts of rlpack are exact on one model. It depends on the model, never on a batch."""

    model: str
    """The model's name, for messages."""
    obstacles: tuple[Obstacle, ...] = ()

    def obstacle(self, parts: Part) -> Obstacle | None:
        """The first obstacle to any of `parts`, or None if all are exact."""
        for obstacle in self.obstacles:
            if obstacle.trait.rules_out & parts:
                return obstacle
        return None

    def require(self, parts: Part) -> None:
        """Refuse the model unless all of `parts` are exact on it.

        Raises:
            UnsupportedError: It names the model, the trait and the setting behind it.
        """
        obstacle = self.obstacle(parts)
        if obstacle is None:
            return
        if obstacle.trait.rules_out == Part.SHARING:
            raise UnsupportedError(
                f"rlpack cannot share prefixes on {self.model} with {obstacle}: "
                "pass share_prefix=False"
            )
        raise UnsupportedError(f"rlpack cannot run {self.model} with {obstacle}")
