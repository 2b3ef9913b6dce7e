"""`rlpack inspect`: what packing and sharing would save on a file of rollouts. No model is run."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rlpack.cli import run_folder
from rlpack.cli.picture import draw
from rlpack.cli.rollouts import Sample, Transcript, read_rollouts
from rlpack.cli.savings import ModelShape, Savings, count_savings
from rlpack.cli.transcripts import split_into_words, tokenize
from rlpack.errors import DataError
from rlpack.models.hub import model_folder
from rlpack.packing.planner import Plan
from rlpack.packing.spec import Spec


def inspect(
    rollouts: Path,
    *,
    step: int | None = None,
    model: str | None = None,
    prompt_column: str | None = None,
    response_column: str | None = None,
    max_tokens: int | None = None,
    recipe: str = "blockwise",
    dp: int = 1,
    tp: int = 1,
    cp: int = 1,
    picture: Path | None = None,
) -> str:
    """Plan a file as one mini-batch, draw the micro-batches, and return the report.

    Args:
        rollouts: A run's folder, or a file of text or token ids in any format that training reads.
        step: Of a run. By default, the newest.
        model: A name or folder, for its tokenizer and shape. No weights are loaded.
        prompt_column: By default, one with a usual name.
        response_column: By default, one with a usual name.
        max_tokens: The rows of a micro-batch. By default, the actor's.
        recipe: The FP8 recipe to align to.
        dp: The number of data-parallel ranks.
        tp: The number of tensor-parallel ranks, with sequence parallelism.
        cp: The number of context-parallel ranks.
        picture: Where to draw. By default, `NAME-packing.png` in the working folder.

    Raises:
        DataError: The file is malformed, or holds no tokens.
    """
    spec = Spec(recipe=recipe, tp=tp, cp=cp, sequence_parallel=True)
    about_run = []
    if rollouts.is_dir():
        model = model or str(rollouts / "model")
        rollouts = run_folder.rollouts_of(rollouts, step)
        about_run = run_folder.describe(rollouts)
    stored = read_rollouts(rollouts, prompt_column, response_column)
    folder = model_folder(model, weights=False) if model else None
    shape = ModelShape.of(folder) if folder else ModelShape()

    transcripts = [rollout for rollout in stored if isinstance(rollout, Transcript)]
    samples = [rollout for rollout in stored if isinstance(rollout, Sample)]
    if transcripts:
        samples = _to_samples(transcripts, folder)
    if not any(len(sample.tokens) for sample in samples):
        raise DataError(f"{rollouts} holds no tokens")

    savings = count_savings(samples, shape, spec, max_tokens, dp)
    picture = picture or Path(f"{rollouts.stem}-packing.png")
    draw(picture, samples, savings.shared, spec)

    lines = [*about_run, *_report(samples, savings), f"Picture: {picture}"]
    if not model:
        words = "words and digits stand in for tokens, and " if transcripts else ""
        lines.append(f"Without --model, {words}the model has Qwen3-1.7B's shape.")
    return "\n".join(lines)


def _to_samples(transcripts: Sequence[Transcript], folder: Path | None) -> list[Sample]:
    if folder is None:
        return split_into_words(transcripts)
    from transformers import AutoTokenizer  # takes seconds to import

    return tokenize(transcripts, AutoTokenizer.from_pretrained(folder))


def _report(samples: Sequence[Sample], savings: Savings) -> list[str]:
    lengths = np.array([len(sample.tokens) for sample in samples])
    responses = np.array([sample.trained.sum() for sample in samples])
    prompts = np.array([_prompt_length(sample) for sample in samples])
    untrained_turns = lengths - prompts - responses
    padded_rows = len(samples) * int(lengths.max())

    lines = [
        f"{len(samples):,} samples: prompts of {prompts.mean():,.0f} and responses of "
        f"{responses.mean():,.0f} tokens on average, the longest sample {lengths.max():,}"
    ]
    if untrained_turns.any():
        lines.append(
            f"Another {untrained_turns.mean():,.0f} tokens on average, such as tool output, "
            "are not trained on"
        )
    return [
        *lines,
        "",
        f"{'':8}{'rows':>14}{'padding':>10}{'micro-batches':>15}{'slowest rank':>14}",
        f"{'padded':8}{padded_rows:14,}{1 - lengths.sum() / padded_rows:10.1%}",
        _table_line("packed", savings.packed),
        _table_line("shared", savings.shared.summary),
        "",
        f"Expected speed-up over packing with full logits: {savings.speed_up:.1f}x, "
        "counting operations only",
    ]


def _prompt_length(sample: Sample) -> int:
    """The tokens before the first that is trained on."""
    return int(sample.trained.argmax()) if sample.trained.any() else len(sample.tokens)


def _table_line(name: str, plan: Plan) -> str:
    rows = np.sum(plan.rows)
    micro_batches = np.size(plan.rows)
    return f"{name:8}{rows:14,}{plan.padding:10.1%}{micro_batches:15,}{plan.imbalance - 1:+14.1%}"
