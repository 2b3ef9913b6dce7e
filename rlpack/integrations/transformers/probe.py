"""Run a model twice on a few tokens, to find what its config does not tell.

Packing is exact if, outside attention, a row's result depends only on its token and on its entry
of `position_ids`. So the first pass runs a sample as anyone would, followed by other tokens. The
second changes those other tokens, shuffles all rows and says where they belong. The sample's
states must stay the same. Both passes have the same shapes and attend in the same order, so they
round alike, and the comparison holds in half precision too.

What small or untrained weights would hide is watched for instead: the arguments of attention,
convolutions, arithmetic on row numbers, and changes to the logits.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from rlpack.integrations.transformers.backend import Mask, attending
from rlpack.models.sharing import Obstacle, Trait
from rlpack.models.transformers_traits import head_of
from rlpack.ops.patching import replaced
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
)
OPTION_TRAITS = {"s_aux": Trait.ATTENTION_SINKS, "softcap": Trait.CAPPED_ATTENTION}

# Parts of the names of torch functions that take row numbers only to address rows.
ADDRESSING = ("index", "getitem", "gather", "scatter", "embedding")


class Probe:
    """Both passes over one model, and what they found."""

    def __init__(self, model: nn.Module, lm: Any, configs: list[Any], recipe: str) -> None:
        self.model = model
        self.lm = lm
        self.configs = configs
        self.obstacles: list[Obstacle] = []
        self.attention_layers: list[nn.Module] = []
        # FP8 layers take only certain numbers of rows.
        self.rows = Spec(recipe=recipe).total(MIN_ROWS)
        quantised = recipe != "none" or getattr(lm, "is_quantized", False)
        self.tolerance = QUANTISED_TOLERANCE if quantised else FULL_PRECISION_TOLERANCE

    def run(self, device: torch.device) -> None:
        """Fill `obstacles` and `attention_layers`. Modes, gradients and generators are kept."""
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
                with _Watch(self.rows, self.obstacles):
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

    def _found(self, trait: Trait, evidence: str) -> None:
        # Raising at once would leave FSDP in the middle of a forward pass.
        self.obstacles.append(Obstacle(trait, evidence))

    def _states(self, tokens: Tensor, positions: Tensor, **inputs: Tensor) -> Tensor:
        """[rows, hidden]: what the head is given, in order of position."""
        head = head_of(self.lm)
        own_forward = vars(head).get("forward")
        head_inputs = []

        def marked_head(hidden: Tensor) -> Tensor:
            head_inputs.append(hidden)
            if own_forward is not None:
                self._check_own_forward(own_forward, head.weight, hidden)
            return _marker(self.rows, head.out_features, hidden.device)

        self.attention_layers = []
        with (
            attending(self.configs, partial(self._attend, positions)),
            replaced(head, "forward", marked_head),
        ):
            logits = self.model(
                input_ids=tokens[None],
                attention_mask=torch.ones_like(tokens[None], dtype=torch.bool),
                use_cache=False,
                return_dict=True,
                **inputs,
            ).logits

        if not self.attention_layers:
            self._found(Trait.OTHER_ATTENTION, "no layer calls its attention backend")
        if [hidden.shape[:-1] for hidden in head_inputs] != [(1, self.rows)]:
            self._found(Trait.OTHER_HEAD, "it is not called once, on every token")
        if not torch.equal(logits.float(), _marker(self.rows, head.out_features, logits.device)):
            self._found(Trait.CHANGED_LOGITS, "its logits are not what its LM head returns")
        hidden = head_inputs[0][0]
        return hidden[positions.argsort().to(hidden.device)]

    def _check_own_forward(
        self, forward: Callable[[Tensor], Tensor], weight: Tensor, hidden: Tensor
    ) -> None:
        """Trainers replace a head's `forward` to cast or move its input, and for no more."""
        hidden = hidden[0].to(weight)
        largest = linear(hidden, weight).abs().max().clamp(min=1 / LARGE_LOGIT)
        hidden = hidden * (LARGE_LOGIT / largest)
        if _distance(forward(hidden[None])[0], linear(hidden, weight)) > HALF_PRECISION_TOLERANCE:
            self._found(Trait.CHANGED_LOGITS, "the head's forward method has been replaced")

    def _attend(
        self,
        positions: Tensor,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Any,
        **options: Any,
    ) -> Tensor:
        self.attention_layers.append(module)
        if value.itemsize == 2:
            self.tolerance = max(self.tolerance, HALF_PRECISION_TOLERANCE)
        self._check_attention(module, mask, options, query.device)
        if len(query) != self.rows or len(key) != self.rows:
            self._found(Trait.OTHER_ATTENTION, "its queries or keys are not one for each token")
            return value.new_zeros(*query.shape[:2], value.shape[-1])

        positions = positions.to(query.device)
        order = positions.argsort()
        query, key, value = (x[order].transpose(0, 1) for x in (query, key, value))
        out = scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=options.get("scaling"), enable_gqa=True
        )
        return out.transpose(0, 1)[positions].contiguous()

    def _check_attention(
        self, module: nn.Module, mask: Any, options: dict[str, Any], device: torch.device
    ) -> None:
        layer = type(module).__name__
        for name, value in options.items():
            given = isinstance(value, Tensor) or callable(value) or isinstance(value, float)
            if given and name not in HARMLESS_OPTIONS:
                self._found(
                    OPTION_TRAITS.get(name, Trait.OTHER_ATTENTION), f"{layer} passes {name}"
                )

        if not isinstance(mask, Mask) or mask.custom:
            self._found(Trait.OTHER_ATTENTION, f"{layer} has a mask of its own")
            return
        first, second = torch.arange(2, device=device)
        if mask.sees(first, first, first, second) or not getattr(module, "is_causal", True):
            self._found(Trait.NOT_CAUSAL, layer)


class _Watch(TorchFunctionMode):
    """Reports convolutions, and numbers that are computed from `torch.arange(rows)`."""

    def __init__(self, rows: int, obstacles: list[Obstacle]) -> None:
        super().__init__()
        self.rows = rows
        self.obstacles = obstacles
        # The tensors are held so that their ids stay theirs.
        self.row_numbers: dict[int, Tensor] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if "conv1d" in name:
            self.obstacles.append(Obstacle(Trait.MIXED_TOKENS, "a convolution"))
        if not isinstance(result, Tensor):
            return result

        counts_rows = name == "arange" and len(result) == self.rows
        if counts_rows or self._reads_row_numbers(name, args):
            self.row_numbers[id(result)] = result
            if result.is_floating_point():
                evidence = "it computes with torch.arange(length) in place of position_ids"
                self.obstacles.append(Obstacle(Trait.ROW_POSITIONS, evidence))
        return result

    def _reads_row_numbers(self, name: str, args: tuple[Any, ...]) -> bool:
        if any(part in name for part in ADDRESSING):
            args = args[:1]
        return any(id(argument) in self.row_numbers for argument in args)


def _marker(rows: int, vocab_size: int, device: torch.device) -> Tensor:
    """[1, rows, vocab_size] logits that every float type holds exactly, and that any cap bends."""
    logits = torch.full((1, rows, vocab_size), LARGE_LOGIT, dtype=torch.float32, device=device)
    logits[..., ::2] = -1.0
    return logits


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
