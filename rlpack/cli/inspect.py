"""`rlpack inspect`: what packing and sharing would save on a file of rollouts, with no model run."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlpack.actor import families
from rlpack.data import prompts as data
from rlpack.data.tables import Row, find_column, read_rows
from rlpack.packing.arrays import Ints, boundaries, ranges
from rlpack.packing.batch import Packing
from rlpack.packing.cost import Cost
from rlpack.packing.index_map import IndexMap
from rlpack.packing.planner import Plan, plan
from rlpack.packing.prefix import PrefixTree
from rlpack.packing.spec import Spec

PROMPTS = ("prompt_ids", *data.PROMPT_COLUMNS, "input", "prompts")
RESPONSES = (
    "response_ids",
    "response",
    "responses",
    "completion",
    "completions",
    "completion_ids",
    "output",
)
HEAD_SHARE = 0.18  # of a token's linear work, in Qwen3-1.7B
COLOURS = {"padding": "#d4d4d4", "prompt": "#7fb2e5", "response": "#f2a65a", "shared": "#2f9e6e"}


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}


def _cell(row: Row, name: str) -> Any:
    """A list of ids is text in a CSV file."""
    value = row.get(name)
    return (
        json.loads(value)
        if isinstance(value, str) and re.fullmatch(r"\[(\d+(, ?\d+)*)?\]", value)
        else value
    )


def _pairs(rows: Sequence[Row], prompt: str | None, response: str | None) -> list[tuple[Any, Any]]:
    """Each sample's prompt and response, as text or as token ids."""
    if not prompt and find_column(rows, ["input_ids"], ""):
        return [_split_ids(row) for row in rows]
    prompt = data.column(rows, prompt, PROMPTS, "--prompt-column", required=True) or ""
    nested = [
        f"{name}.solution" for name, value in rows[0].values.items() if isinstance(value, dict)
    ]
    columns = [name for name in nested if rows[0].get(name)]  # GSM8K's file of model solutions
    if response or not columns or find_column(rows, RESPONSES, "--response-column"):
        columns = [data.column(rows, response, RESPONSES, "--response-column", required=True) or ""]
    pairs = []
    for row in rows:
        asked = _cell(row, prompt)
        if not _is_ids(asked):
            if isinstance(asked, list) and not isinstance(asked[0], dict):
                raise ValueError(
                    f"{row.where}: {prompt} is a list, so it must hold integer token ids or chat messages"
                )
            asked = data.read_prompt(row, prompt)
        for value in (_cell(row, name) if _is_ids(asked) else row.get(name) for name in columns):
            for answer in value if isinstance(value, list) and not _is_ids(value) else [value]:
                if not (_is_ids(answer) if _is_ids(asked) else isinstance(answer, str)):
                    raise ValueError(
                        f"{row.where}: prompt and response must both be text, or both token ids"
                    )
                pairs.append((asked, answer))
    return pairs


def _split_ids(row: Row) -> tuple[list[int], list[int]]:
    ids, mask, response = (
        _cell(row, name) for name in ("input_ids", "attention_mask", "response_mask")
    )
    mask, response = mask or [1] * len(ids or ()), response or _cell(row, "loss_mask")
    if not _is_ids(ids) or len(mask) != len(ids) or len(response or ()) > len(ids):
        raise ValueError(
            f"{row.where}: input_ids must be a list of integers, with masks that match it"
        )
    start = int(row.get("prompt_length") or 0)
    if response:  # a shorter mask covers the end
        start = len(ids) - len(response) + (response.index(1) if 1 in response else len(response))
    prompt, rest = (
        [i for i, real in zip(ids[at], mask[at], strict=True) if real]
        for at in (slice(start), slice(start, None))
    )
    return prompt, rest


def _tokenize(pairs: list[tuple[Any, Any]], folder: Path | None) -> list[tuple[Any, Any]]:
    prompts, responses = (list(column) for column in zip(*pairs, strict=True))
    if len({_is_ids(prompt) for prompt in prompts}) > 1:
        raise ValueError("the file mixes text and token ids")
    if _is_ids(prompts[0]):
        return pairs
    if folder:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(folder)
        ends = tokenizer(
            [text + (tokenizer.eos_token or "") for text in responses], add_special_tokens=False
        ).input_ids
        return list(zip(data.tokenize(prompts, tokenizer), ends, strict=True))
    known: dict[str, int] = {}

    def pieces(text: data.Prompt) -> list[int]:
        text = (
            text
            if isinstance(text, str)
            else "\n".join(f"{m['role']}: {m['content']}" for m in text)
        )
        return [known.setdefault(piece, len(known)) for piece in re.findall(r"[A-Za-z]+|\S", text)]

    return [(pieces(prompt), pieces(response)) for prompt, response in pairs]


def _shape(folder: Path | None) -> tuple[Cost, float]:
    """A layer's cost, and the head's work for a token in units of all the layers' linear work."""
    if folder is None:
        return Cost(), HEAD_SHARE / (1 - HEAD_SHARE)
    hf = families.read_config(folder).get_text_config()
    cost = Cost.from_config(hf)
    linear = 2 * hf.num_attention_heads * families.head_dim(hf) / cost.attention
    return cost, hf.vocab_size * hf.hidden_size / (linear * hf.num_hidden_layers)


def inspect(
    rollouts: Path,
    *,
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
    """The report. The file counts as one mini-batch."""
    spec = Spec(recipe=recipe, tp=tp, cp=cp, sequence_parallel=True)
    if not (pairs := _pairs(read_rows(rollouts), prompt_column, response_column)):
        raise ValueError(f"{rollouts} holds no responses")
    folder = families.model_folder(model, weights=False) if model else None
    samples, (cost, head) = _tokenize(pairs, folder), _shape(folder)
    tokens = np.concatenate([np.array(prompt + response, np.int64) for prompt, response in samples])
    prompts, responses = np.array([[len(part) for part in sample] for sample in samples]).T
    lengths = prompts + responses
    if not lengths.any():
        raise ValueError(f"{rollouts} holds no tokens")
    max_tokens = Packing(spec=spec, max_tokens=max_tokens).budget(lengths)
    packed, shared = (
        plan(x, spec, max_tokens, dp, cost=cost)
        for x in (lengths, PrefixTree.of(tokens, lengths, cost))
    )
    saving = (sum(packed.costs) + head * lengths.sum()) / (
        sum(shared.costs) + head * responses.sum()
    )

    picture = picture or Path(f"{rollouts.stem}-packing.png")
    _draw(picture, tokens, lengths, prompts, shared, spec, cost)
    padded = len(lengths) * int(lengths.max())
    lines = [
        f"{len(lengths):,} samples: prompts of {prompts.mean():,.0f} and responses of {responses.mean():,.0f} tokens"
        f" on average, the longest sample {lengths.max():,}",
        f"\n{'':8}{'rows':>14}{'padding':>10}{'micro-batches':>15}{'slowest rank':>14}",
        f"{'padded':8}{padded:14,}{1 - lengths.sum() / padded:10.1%}",
        *(
            f"{name:8}{np.sum(made.rows):14,}{made.padding:10.1%}{np.size(made.rows):15,}{made.imbalance - 1:+14.1%}"
            for name, made in (("packed", packed), ("shared", shared))
        ),
        f"\nExpected speed-up over packing with full logits: {saving:.1f}x, counting operations only",
        f"Picture: {picture}",
    ]
    if not model:
        words = "" if _is_ids(pairs[0][0]) else "words and digits stand in for tokens, and "
        lines.append(f"Without --model, {words}the model has Qwen3-1.7B's shape.")
    return "\n".join(lines)


def _draw(
    path: Path, tokens: Ints, lengths: Ints, prompts: Ints, made: Plan, spec: Spec, cost: Cost
) -> None:
    """The samples of the first micro-batch as they come, above the micro-batches as rlpack stores them."""
    from matplotlib.colors import ListedColormap
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    starts, stored = boundaries(lengths), []
    batches = [batch for turn in zip(*made.ranks, strict=True) for batch in turn][:12]
    for batch in batches:
        index = IndexMap.shared(
            PrefixTree.of(tokens[ranges(starts[batch], lengths[batch])], lengths[batch], cost), spec
        )
        kinds = np.zeros(index.total)
        kinds[index.rows] = 1 + (index.positions >= prompts[batch].repeat(lengths[batch]))
        stored.append(np.where(np.bincount(index.rows, minlength=index.total) > 1, 3, kinds))
    first = batches[0][:200] or [0]
    place = np.arange(lengths[first].max(initial=1))
    padded = (place < lengths[first, None]) * (1 + (place >= prompts[first, None]))
    width = max(map(len, stored))
    packed = np.array(
        [np.pad(row, (0, width - len(row)), constant_values=np.nan) for row in stored]
    )

    figure = Figure(figsize=(10, 4.6), layout="constrained")
    titles = (
        "Padded: the samples of micro-batch 0",
        f"Packed and shared: {len(stored)} of {np.size(made.rows)} micro-batches",
    )
    for axes, image, title, label in zip(
        figure.subplots(2), (padded, packed), titles, ("sample", "micro-batch"), strict=True
    ):
        axes.imshow(
            image,
            ListedColormap([*COLOURS.values()]),
            aspect="auto",
            interpolation="nearest",
            vmin=0,
            vmax=3,
        )
        axes.hlines(
            np.arange(len(image)) + 0.5,
            -0.5,
            image.shape[1] - 0.5,
            "white",
            linewidth=min(20 / len(image), 3),
        )
        axes.set(title=title, ylabel=label, xlabel="tokens")
        axes.yaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    figure.legend(
        handles=[Patch(color=c, label=name) for name, c in COLOURS.items()],
        loc="outside right upper",
    )
    figure.savefig(path, dpi=110)
