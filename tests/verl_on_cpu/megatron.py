"""verl's Megatron engine, around a model that rlpack builds, since Megatron-Bridge needs a GPU.

The wrappers, the optimizer, the schedule and all passes are verl's and Megatron's own.
"""

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from verl.workers.engine.megatron import transformer_impl as impl

from rlpack import Actor, Parallel
from rlpack.actor.parallel import cuda_calls


class ValueLayer(torch.nn.Linear):
    """Behaves like the critic's head that Megatron-Bridge gives verl."""

    def __init__(self, config):
        super().__init__(config.hidden_size, 1, bias=False)
        self.weight.sequence_parallel = config.sequence_parallel

    def forward(self, hidden, **_):
        values = super().forward(hidden)
        if self.weight.sequence_parallel:
            values = gather_from_sequence_parallel_region(values, False)
        return values, None


class OnCpu:
    def _init_device_mesh(self):
        settings = self.engine_config
        parallel = Parallel(
            tp=settings.tensor_model_parallel_size,
            pp=settings.pipeline_model_parallel_size,
            vpp=settings.virtual_pipeline_model_parallel_size or 1,
            cp=settings.context_parallel_size,
            ep=settings.expert_model_parallel_size,
        )
        self.actor = Actor.from_pretrained(self.model_config.local_path, parallel=parallel)

    def initialize(self):
        self.is_value_model = self.model_config.model_type == "value_model"
        self.param_dtype = torch.float32
        self.tf_config = self.actor.model.config
        overrides = self.engine_config.override_transformer_config
        self.tf_config.calculate_per_token_loss = overrides.get("calculate_per_token_loss", False)
        self.module = list(self.actor.chunks)
        if self.is_value_model and self.module[-1].post_process:
            torch.manual_seed(0)
            self.module[-1].output_layer = ValueLayer(self.tf_config)
        self._maybe_enable_fused_kernels()
        self.optimizer = self.lr_scheduler = None
        if self.engine_config.forward_only:
            return
        buffers = DistributedDataParallelConfig(use_distributed_optimizer=True)
        with cuda_calls():
            self.module = [DistributedDataParallel(self.tf_config, buffers, m) for m in self.module]
            self.optimizer = self._build_optimizer()
        self.lr_scheduler = self._build_lr_scheduler()

    def optimizer_step(self):
        with cuda_calls():
            return super().optimizer_step()

    def _routed_num_tokens(self, data):
        """verl sums this in place, after a move to the GPU that would have copied it."""
        return super()._routed_num_tokens(data).clone()

    def get_per_tensor_param(self, **_):
        return (item for bucket in self.actor.export() for item in bucket.items()), None

    def to(self, *args, **kwargs):
        """Everything stays where it is."""


class WithLMHead(OnCpu, impl.MegatronEngineWithLMHead):
    pass


class WithValueHead(OnCpu, impl.MegatronEngineWithValueHead):
    pass
