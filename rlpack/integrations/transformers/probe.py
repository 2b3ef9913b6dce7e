"""Run a model twice on a few tokens, to find what its config does not tell.

Packing is exact if, outside attention and the recurrent layers that rlpack computes, a row's result
depends only on its token and on its entry of `position_ids`. So the first pass runs a sample as
anyone would, followed by other tokens. The second changes those other tokens, shuffles all rows and
says where they belong. The sample's states must stay the same. Both passes have the same shapes and
attend in the same order, so they round alike, and the comparison holds in half precision too.

What small or untrained weights would hide is watched for instead: the arguments of attention,
other convolutions, arithmetic on row numbers, and changes to the logits.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.functional import linear, scaled_dot_product_attention

from rlpack.integrations.transformers.backend import Mask, attending, follow_masks
from rlpack.integrations.transformers.logits import LogitChange, marker
from rlpack.integrations.transformers.mixers import KEYWORD, Mixing, follow_keyword
from rlpack.integrations.transformers.watch import Watch
from rlpack.models.sharing import Obstacle, Part, Trait
from rlpack.models.transformers_traits import head_of, recurrent_layer_count
from rlpack.ops.patching import replaced
from rlpack.ops.recurrence import Recurrence
from rlpack.packing.index_map import IndexMap
from rlpack.packing.lineage import Lineage
from rlpack.packing.spec import Spec

MIN_ROWS = 19  # a prime, so that no other axis of a model is likely to have this length
SAMPLE_ROWS = 12

FULL_PRECISION_TOLERANCE = 1e-3
HALF_PRECISION_TOLERANCE = 5e-2
QUANTISED_TOLERANCE = 0.25  # quantised activations take their scales from other rows too
LARGE_LOGIT = 256.0  # past any soft cap

# Arguments that rlpack's attention follows, or that stock attention ignores or has in its mask.
HARMLESS_OPTIONS = frozenset(
    {"scaling", "dropout", "sliding_window", "position_ids", "cache_position", "is_causal"}
    | {"s_aux", "softcap"}
)


class Probe:
    """Both passes over one model, and what they found."""

    def __init__(self, model: nn.Module, lm: Any, configs: list[Any], recipe: str) -> None:
        self.model = model
        self.lm = lm
        self.configs = configs
        self.obstacles: list[Obstacle] = []
        self.has_mixers = follow_keyword(lm)
        self.logit_change = LogitChange()
        self.positions = torch.empty(0)
        self._attention_layers: list[nn.Module] = []
        self._watch: Watch | None = None
        self._row_counters: set[nn.Module] = set()
        # FP8 layers take only certain numbers of rows.
        self.rows = Spec(recipe=recipe).total(MIN_ROWS)
        quantised = recipe != "none" or getattr(lm, "is_quantized", False)
        self.tolerance = QUANTISED_TOLERANCE if quantised else FULL_PRECISION_TOLERANCE

    @property
    def reuses_layers(self) -> bool:
        """Whether one attention module runs several times in a pass."""
        return len(set(self._attention_layers)) < len(self._attention_layers)

    def run(self, device: torch.device) -> None:
        """Fill in the attributes, and prepare the layers. Modes, gradients and generators stay."""
        self._compare(device)
        if self._row_counters:  # they may be right once they are given true positions
            for layer in self._row_counters:
                follow_masks(layer, counts_rows=True)
            self.obstacles.clear()
            self._compare(device)
        if not any(Part.ATTENTION in obstacle.trait.rules_out for obstacle in self.obstacles):
            for layer in self._attention_layers:
                follow_masks(layer)

    def _compare(self, device: torch.device) -> None:
        in_order = torch.arange(self.rows, device=device)
        generator = torch.Generator().manual_seed(0)
        shuffled = torch.randperm(self.rows, generator=generator, device="cpu").to(device)
        vocab_size = self.lm.config.get_text_config(decoder=True).vocab_size
        # Special tokens lie at either end of a vocabulary.
        tokens = (vocab_size // 4 + in_order) % vocab_size
        other_tail = torch.where(in_order < SAMPLE_ROWS, tokens, (tokens + MIN_ROWS) % vocab_size)

        try:
            with _undisturbed(self.model, device):
                expected = self._states(tokens, in_order)
                with self._watching():
                    actual = self._states(
                        other_tail[shuffled], shuffled, position_ids=shuffled[None]
                    )
        except (torch.OutOfMemoryError, torch.distributed.DistError):
            raise
        except Exception as error:  # whatever a model raises when it cannot work with the backend
            self._found(Trait.UNKNOWN_MODEL, f"a trial call raised {type(error).__name__}: {error}")
            return

        if _distance(actual[:SAMPLE_ROWS], expected[:SAMPLE_ROWS]) > self.tolerance:
            self._found(Trait.MIXED_TOKENS, "moving a sample's rows changed its hidden states")

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        self._watch = watch = Watch(self.rows)
        with watch:
            yield
        self._watch = None
        if watch.saw_convolution:
            self._found(Trait.MIXED_TOKENS, "a convolution")
        if watch.saw_row_arithmetic:
            evidence = "it computes with torch.arange(length) in place of position_ids"
            self._found(Trait.ROW_POSITIONS, evidence)

    def _found(self, trait: Trait, evidence: str) -> None:
        # Raising at once would leave FSDP in the middle of a forward pass.
        self.obstacles.append(Obstacle(trait, evidence))

    def _states(self, tokens: Tensor, positions: Tensor, **inputs: Any) -> Tensor:
        """[rows, hidden]: what the head is given, in order of position."""
        head = head_of(self.lm)
        own_forward = vars(head).get("forward")
        head_inputs = []

        def marked_head(hidden: Tensor) -> Tensor:
            head_inputs.append(hidden)
            if own_forward is not None:
                self._check_own_forward(own_forward, head, hidden)
            return marker(self.rows, head.out_features, hidden.device)

        lm_forward = self.lm.forward
        outputs = []

        def recorded_forward(*args: Any, **kwargs: Any) -> Any:
            """The model's own logits, before a wrapper rounds them."""
            output = lm_forward(*args, **kwargs)
            outputs.append(output.logits)
            return output

        self._attention_layers = []
        self.positions = positions
        mixing = self._mixing(positions)
        if self.has_mixers:
            inputs[KEYWORD] = mixing
        with (
            attending(self.configs, self),
            replaced(head, "forward", marked_head),
            replaced(self.lm, "forward", recorded_forward),
        ):
            passed = self.model(
                input_ids=tokens[None],
                attention_mask=torch.ones_like(tokens[None], dtype=torch.bool),
                use_cache=False,
                return_dict=True,
                **inputs,
            ).logits

        if mixing.scans < recurrent_layer_count(self.lm):
            self._found(Trait.OTHER_LAYER, "a recurrence other than gated delta net and Mamba 2")
        self.has_mixers = mixing.was_used
        if not (self._attention_layers or mixing.scans):
            self._found(Trait.OTHER_ATTENTION, "no layer calls its attention backend")
        if [hidden.shape[:-1] for hidden in head_inputs] != [(1, self.rows)]:
            self._found(Trait.OTHER_HEAD, "it is not called once, on every token")
        # A wrapper that has kept the model's bound method calls that one.
        logits = outputs[0] if outputs else passed
        change = LogitChange.between(marker(self.rows, head.out_features, logits.device), logits)
        if change is None or not torch.equal(logits.to(passed), passed):
            self._found(Trait.CHANGED_LOGITS, "by more than a scale and a soft cap")
        else:
            self.logit_change = change
        hidden = head_inputs[0][0]
        return hidden[positions.argsort().to(hidden.device)]

    def _mixing(self, positions: Tensor) -> Mixing:
        one_sample = IndexMap.thd(np.array([self.rows]), Spec(recipe="none"))
        given_rows = positions.cpu().numpy()
        recurrence = Recurrence(Lineage.of(one_sample), positions.device, given_rows=given_rows)
        return Mixing(recurrence, self._check_options)

    def _check_own_forward(
        self, forward: Callable[[Tensor], Tensor], head: Any, hidden: Tensor
    ) -> None:
        """Trainers replace a head's `forward` to cast or move its input, and for no more."""
        hidden = hidden[0].to(head.weight)
        largest = linear(hidden, head.weight).abs().max().clamp(min=1 / LARGE_LOGIT)
        hidden = hidden * (LARGE_LOGIT / largest)
        expected = linear(hidden, head.weight, head.bias)
        if _distance(forward(hidden[None])[0], expected) > HALF_PRECISION_TOLERANCE:
            self._found(Trait.CHANGED_LOGITS, "the head's forward method has been replaced")

    def __call__(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Any,
        **options: Any,
    ) -> Tensor:
        """Stand in for attention."""
        self._attention_layers.append(module)
        if self._watch is not None and self._watch.saw_row_arithmetic:
            self._row_counters.add(module)
        if value.itemsize == 2:
            self.tolerance = max(self.tolerance, HALF_PRECISION_TOLERANCE)
        self._check_attention(module, mask, options, query.device)
        if len(query) != self.rows or len(key) != self.rows:
            self._found(Trait.OTHER_ATTENTION, "its queries or keys are not one for each token")
            return value.new_zeros(*query.shape[:2], value.shape[-1])

        positions = self.positions.to(query.device)
        order = positions.argsort()
        query, key, value = (x[order].transpose(0, 1) for x in (query, key, value))
        out = scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=options.get("scaling"), enable_gqa=True
        )
        return out.transpose(0, 1)[positions].contiguous()

    def _check_attention(
        self, module: nn.Module, mask: Any, options: dict[str, Any], device: torch.device
    ) -> None:
        self._check_options(module, options)
        layer = type(module).__name__
        if not isinstance(mask, Mask) or mask.custom:
            self._found(Trait.OTHER_ATTENTION, f"{layer} has a mask of its own")
            return
        first, second = torch.tensor([0, 1], device=device)
        if mask.sees(first, first, first, second) or not getattr(module, "is_causal", True):
            self._found(Trait.NOT_CAUSAL, layer)

    def _check_options(self, module: nn.Module, options: dict[str, Any]) -> None:
        for name, value in options.items():
            given = isinstance(value, Tensor) or callable(value) or isinstance(value, float)
            if given and name not in HARMLESS_OPTIONS:
                self._found(Trait.OTHER_ATTENTION, f"{type(module).__name__} passes {name}")


def _distance(actual: Tensor, expected: Tensor) -> float:
    """The median row's relative error. In a few rows, rounding may have chosen another expert."""
    expected = expected.float()
    error = (actual.float() - expected).norm(dim=-1)
    size = expected.norm(dim=-1).clamp(min=torch.finfo(torch.float32).tiny)
    return float((error / size).median())


@contextlib.contextmanager
def _undisturbed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Run in eval mode, without gradients or compilation, and leave no trace of it."""
    accelerators = [] if device.type == "cpu" else [device]
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.random.fork_rng(accelerators, device_type=device.type))
        # Weights that autocast has cached without a gradient would serve the real call too.
        stack.callback(torch.clear_autocast_cache)
        for module in model.modules():
            stack.enter_context(replaced(module, "training", False))
            if isinstance(module, FSDPModule):
                # A root stays gathered for its backward pass. An optimizer made next would
                # take the gathered copies for the parameters.
                stack.callback(module.reshard)
        yield
