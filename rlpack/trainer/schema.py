"""Every setting of a run. The defaults suit a pretrained model, and presets change them."""

from dataclasses import dataclass, field
from typing import Any

from rlpack.packing.recipes import RECIPES
from rlpack.rollout.names import ENGINES

TINY = "tiny"
TINY_HYBRID = "tiny_hybrid"
TINY_AGENT = "tiny_agent"
TINY_MODELS = (TINY, TINY_HYBRID, TINY_AGENT)
MOST_RANKS = 4096  # on one axis; more is a typing mistake


def one_of(default: Any, *others: Any) -> Any:
    """A setting with a few values."""
    return field(default=default, metadata={"choices": (default, *others)})


def at_least(low: float, default: Any, at_most: float = 2**31) -> Any:
    """A setting with a range."""
    return field(default=default, metadata={"range": (low, at_most)})


@dataclass(kw_only=True)
class ChunkSettings:
    """Chunk size by token count. Empty lists mean the device's default."""

    boundaries: list[int] = field(default_factory=list)
    chunks: list[int] = field(default_factory=list)


@dataclass(kw_only=True)
class ModelSettings:
    name: str = TINY
    """A Hugging Face name or folder. `tiny`, `tiny_hybrid` and `tiny_agent` are built in."""
    dtype: str = one_of("auto", "float32", "bfloat16")
    """auto: bfloat16 on a GPU, float32 on a CPU."""
    fp8: str | None = one_of(None, *RECIPES)
    """The recipe for the layers' matrix products."""
    backend: str = one_of("auto", "torch", "te")
    """auto: Transformer Engine for bf16 and FP8, where it is installed and there is a GPU."""
    recompute: bool = False
    """Run each layer again in the backward pass, to save memory."""
    head_chunks: ChunkSettings = field(default_factory=ChunkSettings)
    """Rows of logits at a time."""
    expert_chunks: ChunkSettings = field(default_factory=ChunkSettings)
    """Tokens through an expert at a time."""


@dataclass(kw_only=True)
class DataSettings:
    path: str | None = None
    """Prompts in JSONL, JSON, Parquet or CSV. Without it, a built-in task."""
    eval_path: str | None = None
    """Held-out prompts."""
    holdout: int = at_least(0, 0)
    """Without `eval_path`, how many prompts to set aside for evaluation."""
    prompt_column: str | None = None
    """Found by its name if not set."""
    answer_column: str | None = None
    """Likewise. Dots reach into nested fields."""
    max_prompt_tokens: int = at_least(1, 1024)
    """Longer prompts are counted, reported and left out."""
    system_prompt: str | None = None
    """For the rows that have none of their own."""
    tools: str | None = None
    """A JSON or JSONL file of tool schemas, for the rows that have none of their own."""
    template_args: dict[str, Any] = field(default_factory=dict)
    """Variables for the chat template, as in `data.template_args.enable_thinking=false`."""


@dataclass(kw_only=True)
class RewardSettings:
    function: str | None = None
    """gsm8k, math, exact, `file.py:name` or `module:name`. For a data file, gsm8k by default."""
    functions: list[str] = field(default_factory=list)
    """Several in its place. Each is logged by name."""
    weights: list[float] = field(default_factory=list)
    """One for each function. Unset: all 1."""
    concurrency: int = at_least(1, 64, at_most=4096)
    """Calls at a time, of a function or of the environments."""
    timeout_seconds: float | None = at_least(0.001, None)
    """For one such call. Unset: `trainer.timeout_seconds`."""
    retries: int = at_least(0, 2, at_most=16)
    """After a function has raised or is late. An environment's call is never repeated."""


@dataclass(kw_only=True)
class RolloutSettings:
    engine: str = one_of(*ENGINES)
    """What generates."""
    prompts: int = at_least(1, 8)
    """Prompts in a step."""
    group: int = at_least(1, 4)
    """Responses to each prompt."""
    max_new_tokens: int = at_least(1, 256)
    """The longest response, or turn."""
    temperature: float = at_least(0.01, 1.0)
    """For sampling, and for the actor's log-probs."""
    top_k: int | None = at_least(1, None)
    """Draw only from this many of the likeliest tokens."""
    top_p: float = at_least(0.001, 1.0, at_most=1)
    """Draw only from the likeliest tokens that have this much probability."""
    stop: list[str] = field(default_factory=list)
    """Strings that end a response, and stay in it."""
    environment: str | None = None
    """A class for episodes of several turns, as `file.py:name` or `module:name`."""
    max_turns: int = at_least(1, 16)
    """Of the model, in an episode."""
    max_episode_tokens: int | None = at_least(1, None)
    """An episode takes no turn that could pass this. Unset: the model's longest."""
    batch_size: int = at_least(1, 256)
    """Sequences that a worker generates at a time."""
    quantization: str | None = one_of(None, "fp8_block", "mxfp8", "mxfp4", "nvfp4")
    """Sample from weights in this format."""
    workers: int = at_least(0, 0)
    """Workers of its own. 0: on the actor's."""
    servers: list[str] = field(default_factory=list)
    """SGLang: URLs to join, whose key is in RLPACK_SGLANG_KEY. Unset: each worker starts one."""
    server_python: str | None = None
    """SGLang: the Python that has it. Unset: the worker's own."""
    server_args: list[str] = field(default_factory=list)
    """SGLang: more arguments for `launch_server`."""


@dataclass(kw_only=True)
class AlgorithmSettings:
    name: str = one_of("ppo", "grpo", "dapo", "gspo", "dr_grpo", "cispo")
    """Set it with `algorithm=NAME`, which brings that algorithm's defaults."""
    objective: str | None = None
    """Your own, as `file.py:name` or `module:name`. Unset: the algorithm's."""
    epochs: int = at_least(1, 1)
    """Passes over a step's rollouts."""
    mini_batches: int = at_least(1, 1)
    """Optimizer steps in a pass."""
    aggregation: str = one_of("token_mean", "sequence_mean", "constant")
    """Always over the whole mini-batch. constant: over episodes times `max_new_tokens`."""
    clip: float = at_least(0, 0.2)
    """How far the probability ratio may fall below 1."""
    clip_high: float | None = at_least(0, None)
    """How far it may rise above 1. Unset: as far as `clip`."""
    normalize_advantages: bool = True
    """Without a critic: divide by the deviation of a group's rewards."""
    resample_rounds: int = at_least(0, 0)
    """Leave out groups whose rewards are all equal, and sample up to this many more batches."""
    overlong_share: float = at_least(0, 0.0, at_most=1)
    """A penalty grows over this last share of `max_new_tokens`."""
    overlong_penalty: float = at_least(0, 1.0)
    """What it grows to."""
    kl_coef: float = at_least(0, 0.0)
    """A KL penalty towards the starting model; 0.001 for PPO. At 0 no reference is loaded."""
    entropy_coef: float = at_least(0, 0.0)
    """An entropy bonus."""
    router_coef: float = at_least(0, 0.0)
    """The load-balancing loss of a mixture of experts."""
    importance_sampling: bool | None = None
    """Correct for the gap between rollout and actor. Unset: under FP8, top-k or top-p."""
    importance_cap: float = at_least(1, 2.0)
    """Where the correction is truncated."""
    skip: bool = True
    """Leave out work that cannot change the update."""
    gamma: float = at_least(0, 1.0, at_most=1)
    """PPO: the discount."""
    lam: float = at_least(0, 0.95, at_most=1)
    """PPO: GAE's lambda."""
    value_clip: float = at_least(0, 0.5)
    """PPO: how far a value may move in a step."""


@dataclass(kw_only=True)
class OptimSettings:
    lr: float = at_least(0, 2e-6)
    """The actor's AdamW learning rate."""
    critic_lr: float = at_least(0, 1e-5)
    """The critic's."""
    warmup_steps: int = at_least(0, 0)
    """Both rise linearly over this many steps."""
    weight_decay: float = at_least(0, 0.0)
    """On matrices only."""
    clip_grad: float = at_least(0, 1.0)
    """The largest gradient norm. 0: no clipping."""


@dataclass(kw_only=True)
class PackingSettings:
    layout: str = one_of("thd", "bshd")
    """Only thd shares prefixes."""
    recipe: str | None = one_of(None, *RECIPES)
    """The alignment. It follows `model.fp8`. Without that, rows pad to a multiple of 16."""
    max_tokens: int | None = at_least(1, None)
    """Padded rows alive on a rank. Unset: 8,192, or what the longest sample needs."""
    share_prefix: bool = True
    """Compute shared prefixes once, where that pays."""
    buckets: list[int] = field(default_factory=list)
    """Lengths to pad to, for static shapes."""


@dataclass(kw_only=True)
class ParallelSettings:
    dp: int | None = at_least(1, None, at_most=MOST_RANKS)
    """Data-parallel copies. Unset: 1, or as many as `ep` needs."""
    tp: int = at_least(1, 1, at_most=MOST_RANKS)
    """Tensor parallelism."""
    pp: int = at_least(1, 1, at_most=MOST_RANKS)
    """Pipeline stages."""
    vpp: int = at_least(1, 1)
    """Interleaved chunks on each stage."""
    cp: int = at_least(1, 1, at_most=MOST_RANKS)
    """Context parallelism."""
    ep: int = at_least(1, 1, at_most=MOST_RANKS)
    """Expert parallelism. It must divide dp * cp."""
    sequence_parallel: bool = True
    """Takes effect when tp > 1."""


@dataclass(kw_only=True)
class TrainerSettings:
    steps: int = at_least(1, 100)
    """Raise it to extend a finished run."""
    output_dir: str | None = None
    """Unset: a folder under outputs/, named after the settings."""
    save_every: int = at_least(0, 20)
    """Steps between checkpoints. 0: only at the end, or when stopped."""
    keep: int = at_least(1, 2)
    """Checkpoints to keep."""
    eval_every: int = at_least(1, 10)
    """Steps between evaluations, if there is held-out data."""
    timeout_seconds: float = at_least(1, 3600)
    """A phase that takes longer counts as stuck."""
    max_restarts: int = at_least(0, 3)
    """After a dead or stuck worker, from one checkpoint."""
    accept_changes: bool = False
    """Resume although the model, the data, the reward or the objective has changed."""
    rollouts_mib: float = at_least(0, 256)
    """The room for saved rollouts, of which the oldest go first. 0: none are saved."""
    wandb_project: str | None = None
    """Also send the metrics to this Weights & Biases project."""


@dataclass(kw_only=True)
class RaySettings:
    address: str | None = None
    """An existing cluster. Unset: a private local one."""
    gpus: bool | None = None
    """A GPU for each worker. Unset: if the cluster has any."""


@dataclass(kw_only=True)
class Config:
    seed: int = at_least(0, 0)
    """Fixes the order of prompts, the samples, and the tiny model."""
    model: ModelSettings = field(default_factory=ModelSettings)
    data: DataSettings = field(default_factory=DataSettings)
    reward: RewardSettings = field(default_factory=RewardSettings)
    rollout: RolloutSettings = field(default_factory=RolloutSettings)
    algorithm: AlgorithmSettings = field(default_factory=AlgorithmSettings)
    optim: OptimSettings = field(default_factory=OptimSettings)
    packing: PackingSettings = field(default_factory=PackingSettings)
    parallel: ParallelSettings = field(default_factory=ParallelSettings)
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    ray: RaySettings = field(default_factory=RaySettings)
