"""A picture of samples as they come, above the micro-batches as rlpack stores them."""

from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from rlpack.cli.rollouts import Sample
from rlpack.packing.pieces import Piece
from rlpack.packing.schedule import Packing, Schedule
from rlpack.packing.spec import Spec

# The value of a pixel is its colour's place here.
COLOURS = {"padding": "#d4d4d4", "prompt": "#7fb2e5", "response": "#f2a65a", "shared": "#2f9e6e"}
PADDING, PROMPT, RESPONSE, SHARED = range(len(COLOURS))
MAX_MICRO_BATCHES = 12
MAX_SAMPLES = 200
FIGURE_INCHES = (10, 4.6)
DOTS_PER_INCH = 110
# The white lines between rows, in points: all of them together, and the thickest one.
ALL_GAPS = 20
MAX_GAP = 3


def draw(path: Path, samples: Sequence[Sample], shared: Schedule, spec: Spec) -> None:
    """Write the picture.

    Args:
        path: Where to. Its suffix names the format.
        samples: The mini-batch.
        shared: Its schedule with shared prefixes.
        spec: The alignment that the schedule was made with.
    """
    in_order_of_running = _pieces(shared)
    batches = in_order_of_running[:MAX_MICRO_BATCHES]
    first_samples = [samples[i] for i in batches[0].samples[:MAX_SAMPLES]] or samples[:1]
    padded = _stack([_kinds(sample) for sample in first_samples], fill=PADDING)
    packed = _stack([_stored_kinds(batch, samples, spec) for batch in batches], fill=np.nan)

    figure = Figure(figsize=FIGURE_INCHES, layout="constrained")
    top, bottom = figure.subplots(2)
    _show(top, padded, "Padded: the samples of micro-batch 0", "sample")
    title = f"Packed and shared: {len(batches)} of {len(in_order_of_running)} micro-batches"
    _show(bottom, packed, title, "micro-batch")
    legend = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    figure.legend(handles=legend, loc="outside right upper")
    figure.savefig(path, dpi=DOTS_PER_INCH)


def _pieces(made: Schedule) -> list[Piece]:
    """Each rank's first piece, then each one's second and so on, with the batch's numbering."""
    turns: list[tuple[int, Piece]] = []
    for numbers, steps in zip(made.samples, made.steps, strict=True):
        pieces = [step.piece for step in steps if not step.action.resumes]
        turns += enumerate(replace(piece, samples=numbers[piece.samples]) for piece in pieces)
    return [piece for _, piece in sorted(turns, key=itemgetter(0))]


def _kinds(sample: Sample) -> np.ndarray:
    return np.where(sample.trained, RESPONSE, PROMPT)


def _stored_kinds(piece: Piece, samples: Sequence[Sample], spec: Spec) -> np.ndarray:
    """Return the kind of each row of a packed micro-batch, which may be a dummy with no samples."""
    index = Packing(spec=spec).index_map(piece)
    token_kinds = [np.zeros(0, np.int64)]
    for sample, start, length in zip(piece.samples, piece.starts, piece.lengths, strict=True):
        token_kinds.append(_kinds(samples[sample])[start : start + length])

    kinds = np.full(index.total, PADDING)
    kinds[index.rows] = np.concatenate(token_kinds)
    tokens_in_row = np.bincount(index.rows, minlength=index.total)
    return np.where(tokens_in_row > 1, SHARED, kinds)


def _stack(lines: Sequence[np.ndarray], fill: float) -> np.ndarray:
    width = max(1, *map(len, lines))
    image = np.full((len(lines), width), fill, float)
    for number, line in enumerate(lines):
        image[number, : len(line)] = line
    return image


def _show(axes: Any, image: np.ndarray, title: str, line_name: str) -> None:
    height, width = image.shape
    colours = ListedColormap(list(COLOURS.values()))
    axes.imshow(image, colours, aspect="auto", interpolation="nearest", vmin=PADDING, vmax=SHARED)
    # A pixel's centre is at a whole number, so its edges are at halves.
    gap = min(ALL_GAPS / height, MAX_GAP)
    axes.hlines(np.arange(height) + 0.5, -0.5, width - 0.5, "white", linewidth=gap)
    axes.set(title=title, ylabel=line_name, xlabel="tokens")
    axes.yaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
