"""verl's own settings, workers and balancing, on gloo ranks and without Ray."""

import os
import uuid
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

# First, since verl's modules read the platform as they load.
import tests.verl_on_cpu.plugin  # noqa: F401

# isort: split
import hydra
import torch
import torch.distributed as dist
import transfer_queue
import verl
from tensordict import TensorDict
from verl.trainer.ppo.v1 import get_trainer_cls
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.tensordict_utils import assign_non_tensor, index_select_tensor_dict
from verl.workers.config import TrainingWorkerConfig
from verl.workers.engine_workers import ActorRolloutRefWorker, TrainingWorker
from verl.workers.utils.losses import value_loss
from verl.workers.utils.padding import response_from_nested


def overrides(folder, engine, dtype="fp32"):
    """What a job on this CPU needs besides verl's defaults. `engine` is a strategy."""
    chosen = [f"actor_rollout_ref.model.path={folder}", f"critic.model.path={folder}"]
    chosen += ["actor_rollout_ref.rollout.name=scripted", "trainer.device=cpu"]
    if engine == "megatron":
        # verl's fused head for Megatron is a Triton kernel.
        return ["model_engine=megatron", "actor_rollout_ref.model.use_fused_kernels=False", *chosen]
    chosen.append("actor_rollout_ref.model.fused_kernel_options.impl_backend=torch")
    roles = {
        "actor_rollout_ref.actor": "fsdp_config",
        "actor_rollout_ref.ref": "fsdp_config",
        "critic": "fsdp",
    }
    for role, section in roles.items():
        chosen.append(f"{role}.strategy={engine}")
        chosen.append(f"{role}.{section}.strategy={engine}")
        chosen.append(f"{role}.{section}.use_torch_compile=False")
        chosen.append(f"+{role}.{section}.mixed_precision={{param_dtype:{dtype}}}")
    return chosen


def settings(*changes):
    folder = Path(verl.__file__).parent / "trainer" / "config"
    with hydra.initialize_config_dir(str(folder), version_base=None):
        config = hydra.compose("ppo_trainer", list(changes))
    for role in config.actor_rollout_ref.actor, config.critic:
        role.optim.total_training_steps = 1000  # which verl's trainer would fill in
    return config


def _as_a_ray_worker():
    place = {"RANK": str(dist.get_rank()), "WORLD_SIZE": str(dist.get_world_size())}
    os.environ.update(place, MASTER_ADDR="127.0.0.1", MASTER_PORT="0")


def policy_worker(config, role="actor"):
    """The `TrainingWorker` of an actor or of a reference policy, as verl's own worker makes it."""
    _as_a_ray_worker()
    worker = ActorRolloutRefWorker(config.actor_rollout_ref, role)
    worker.init_model()
    return getattr(worker, role)


def critic_worker(config):
    _as_a_ray_worker()
    critic = omega_conf_to_dataclass(config.critic)
    critic.engine.infer_max_token_len_per_gpu = critic.ppo_max_token_len_per_gpu
    critic.engine.max_token_len_per_gpu = critic.ppo_max_token_len_per_gpu
    torch.manual_seed(0)
    worker = TrainingWorker(
        TrainingWorkerConfig(
            model_type="value_model",
            model_config=critic.model,
            engine_config=critic.engine,
            optimizer_config=critic.optim,
            checkpoint_config=critic.checkpoint,
        )
    )
    worker.reset()
    worker.set_loss_fn(partial(value_loss, config=critic))
    return worker


def jagged(rows):
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def rollouts(samples):
    """verl's batch for samples with `ids`, `trained` and `advantage`."""
    ids = [torch.as_tensor(sample.ids) for sample in samples]
    trained = [torch.as_tensor(sample.trained).long() for sample in samples]
    starts = [max(int(mask.argmax()), 1) for mask in trained]
    masks = [mask[start:] for mask, start in zip(trained, starts, strict=True)]
    fields = {
        "input_ids": ids,
        "position_ids": [torch.arange(len(row)) for row in ids],
        "prompts": [row[:start] for row, start in zip(ids, starts, strict=True)],
        "responses": [row[start:] for row, start in zip(ids, starts, strict=True)],
        "response_mask": masks,
        "loss_mask": masks,
        "advantages": [float(s.advantage) * mask for s, mask in zip(samples, masks, strict=True)],
    }
    return TensorDict({name: jagged(rows) for name, rows in fields.items()}, [len(samples)])


def select(data, rows):
    return index_select_tensor_dict(data, list(rows))


def infer(worker, data, **options):
    """The pass for old log-probs or for values. Each output is cut to the responses."""
    data = data.copy()
    assign_non_tensor(data, **dict(calculate_entropy=True, compute_loss=False) | options)
    output = worker.infer_batch(data)
    if output is None:  # this rank has no outputs
        return {}
    names = [name for name in output.keys() if name != "metrics"]  # noqa: SIM118
    return {name: response_from_nested(output[name], data["response_mask"]) for name in names}


def update(worker, data, mini_batch_size, **options):
    """verl's metrics, or None on a rank that has none."""
    data = data.copy()
    sizes = dict(global_batch_size=mini_batch_size, mini_batch_size=mini_batch_size)
    assign_non_tensor(data, **sizes | options)
    output = worker.train_mini_batch(data)
    return None if output is None else output["metrics"]


class Driver:
    """verl's trainer as far as its balancing goes, with a batch in place of its queue."""

    def __init__(self, config, dp, data, groups):
        self.trainer = object.__new__(get_trainer_cls("sync"))
        ranks = list(range(dp))
        if not verl.__version__.startswith("0.9"):
            ranks = [SimpleNamespace(dp_rank=rank) for rank in ranks]
        self.workers = SimpleNamespace(_dispatch_info={"actor": ranks})
        vars(self.trainer).update(
            config=config,
            actor_rollout_wg=self.workers,
            use_critic=False,
            global_steps=1,
            tokenizer=SimpleNamespace(eos_token_id=0),
        )
        keys = [f"{uuid.uuid5(uuid.NAMESPACE_OID, str(g))}_{i}_0" for i, g in enumerate(groups)]
        tags = [{"seq_len": length} for length in data["input_ids"].offsets().diff().tolist()]
        self.batch = transfer_queue.KVBatchMeta(keys=keys, tags=tags, partition_id="train")
        self.row_of = {key: row for row, key in enumerate(keys)}
        self.data = data
        self.dp = dp
        self.metrics = {}

    def balance(self):
        """[dp, samples]: each rank's rows of the batch."""
        with self._queue():
            self.batch = self.trainer._balance_batch(self.batch, metrics=self.metrics)
        return self._shares()

    def update(self, function):
        """`function` gets each rank's rows, and returns verl's metrics."""
        self.workers.update_actor = lambda _: {"metrics": function(self._shares())}
        with self._queue():
            self.trainer._update_actor(self.batch, metrics=self.metrics)

    def _shares(self):
        return torch.tensor([self.row_of[key] for key in self.batch.keys]).view(self.dp, -1)

    def _queue(self):
        def get(keys, partition_id, select_fields):
            return select(self.data.select(*select_fields), map(self.row_of.get, keys))

        return mock.patch.object(transfer_queue, "kv_batch_get", get)
