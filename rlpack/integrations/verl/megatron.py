"""verl's Megatron engine."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from rlpack.actor.attention import keeps_amax_history
from rlpack.actor.forward import head_for, unwrap
from rlpack.actor.parallel import current_device
from rlpack.actor.passes import Pass
from rlpack.actor.traits import support_of
from rlpack.errors import UnsupportedError
from rlpack.integrations.notices import first_that_holds
from rlpack.integrations.verl.engine import Engine
from rlpack.models.sharing import Part
from rlpack.ops.objective import Objective
from rlpack.ops.patching import replaced
from rlpack.ops.scoring import OwnTargets, Scores, score_tokens, score_values, spread
from rlpack.ops.stepping import AnyLoss
from rlpack.packing.batch import Work
from rlpack.packing.cost import Cost
from rlpack.packing.recipes import RECIPES
from rlpack.packing.schedule import Packing
from rlpack.packing.spec import Spec

WIDEST_RECIPE = "nvfp4"


class MegatronEngine(Engine):
    """Under any parallel layout, and with fused kernels too."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._chunks = [unwrap(model) for model in engine.module]
        self._check()
        self._config = self._chunks[0].config
        self._groups = self._chunks[0].pg_collection
        self.device = current_device()
        self.sequence_ranks = self._groups.cp.size()

    def packing(self, max_tokens: int) -> Packing:
        config = self._config
        settings = self.verl.engine_config
        bucket = settings.pad_to_length_bucket if settings.pad_to_length else 1
        spec = spec_of(self._chunks[0], total_multiple=bucket)
        is_interleaved = len(self._chunks) > 1
        is_sharded = getattr(settings, "use_megatron_fsdp", False)
        return Packing(
            spec=spec,
            max_tokens=spec.total(max_tokens * spec.cp) // spec.cp,
            cost=Cost.from_config(config).on_device(self.device.type != "cpu", spec.cp),
            # A fused gradient is overwritten by the first micro-batch, which must thus end first.
            pipelined=self._groups.pp.size() > 1 or config.gradient_accumulation_fusion,
            step_multiple=config.microbatch_group_size_per_vp_stage if is_interleaved else 1,
            lockstep=bool(config.num_moe_experts) or keeps_amax_history(config) or is_sharded,
        )

    def loss_scale(self, work: Work) -> float:
        if self._config.calculate_per_token_loss:  # Megatron then adds up, where verl averages
            return 1 / self.verl.get_data_parallel_size()
        # Megatron averages over micro-batches and context-parallel ranks, where verl adds up.
        return len(work.steps) * self.sequence_ranks

    def run(self, work: Work, loss: AnyLoss | None) -> Tensor:
        outputs = 1 if self.is_critic else 2
        with contextlib.ExitStack() as stack:
            for gpt in self._chunks:
                if hasattr(gpt, "forward_backup"):  # verl has put its fused head in
                    stack.enter_context(replaced(gpt, "forward", gpt.forward_backup))
            stack.enter_context(torch.set_grad_enabled(loss is not None))
            scores = Pass(self.verl.module, work, self._score, outputs, loss).run()
        groups = self._groups.cp, self._groups.pp
        return spread(scores.tokens, scores.values, len(work.request.wanted), *groups)

    def has_outputs(self) -> bool:
        return self._chunks[-1].post_process

    def _score(
        self, hidden: Tensor, weight: Tensor, own: OwnTargets, objective: Objective | None
    ) -> Scores:
        gpt = self._chunks[-1]
        if not self.is_critic:
            return score_tokens(hidden.to(weight.dtype), weight, own, head_for(gpt), objective)
        weight = gpt.output_layer.weight
        if getattr(weight, "sequence_parallel", False):
            # Megatron adds up this gradient over the ranks, and here each of them has all of it.
            weight = weight.float()
            weight = weight.detach() + (weight - weight.detach()) / self._groups.tp.size()
        return score_values(hidden, weight, own, objective, gpt.output_layer.bias)

    def _check(self) -> None:
        settings = self.verl.engine_config
        reasons = {
            "use_remove_padding=False": not settings.use_remove_padding,
            "dynamic_context_parallel=True": settings.dynamic_context_parallel,
            "batch_invariant=True": getattr(settings, "batch_invariant", False),
            "a vision-language model": hasattr(self.verl.model_config.hf_config, "vision_config"),
            "mtp.enable=True": self.verl.model_config.mtp.enable,
            "router_replay": self.verl.enable_routing_replay,
        }
        for gpt in self._chunks:
            obstacle = support_of(gpt).obstacle(Part.HEAD | Part.SHARING | Part.PIECES)
            reasons[str(obstacle)] = obstacle is not None
        reason = first_that_holds(reasons)
        if reason is not None:
            raise UnsupportedError(reason)


def spec_of(gpt: Any, total_multiple: int = 1, buckets: tuple[int, ...] = ()) -> Spec:
    """The alignment that an unwrapped model needs."""
    return Spec(
        recipe=_recipe(gpt.config),
        tp=gpt.pg_collection.tp.size(),
        cp=gpt.pg_collection.cp.size(),
        sequence_parallel=gpt.config.sequence_parallel,
        total_multiple=total_multiple,
        buckets=buckets,
    )


def _recipe(config: Any) -> str:
    if config.fp4:
        return "nvfp4"
    if not config.fp8:
        return "none"
    name = getattr(config.fp8_recipe, "value", config.fp8_recipe)  # an enum, or its text
    return name if name in RECIPES else WIDEST_RECIPE
