"""`rlpack inspect`."""

import argparse
from pathlib import Path
from typing import Any


def add_parser(commands: Any) -> None:
    """Declare the command and its arguments."""
    parser = commands.add_parser(
        "inspect", help="read a run's rollouts, or see what packing saves on yours"
    )
    parser.add_argument(
        "rollouts",
        type=Path,
        help="a run's folder, or JSONL, JSON, Parquet or CSV with text or token ids",
    )
    parser.add_argument("--step", type=int, help="of a run's folder (default the newest)")
    parser.add_argument(
        "--model", help="a name or folder, for its tokenizer and shape; no weights are loaded"
    )
    parser.add_argument("--prompt-column")
    parser.add_argument("--response-column")
    parser.add_argument(
        "--max-tokens", type=int, help="rows of a micro-batch (default 8192, or the longest sample)"
    )
    parser.add_argument(
        "--recipe", default="blockwise", help="the FP8 alignment (default blockwise)"
    )
    for axis in ("dp", "tp", "cp"):
        parser.add_argument(f"--{axis}", type=int, default=1)
    parser.add_argument(
        "--picture", type=Path, help="where to draw the micro-batches (default NAME-packing.png)"
    )
    parser.set_defaults(command=run)


def run(options: argparse.Namespace) -> None:
    """Print the report, and draw the picture."""
    from rlpack.cli.report import inspect

    arguments = {name: value for name, value in vars(options).items() if name != "command"}
    print(inspect(**arguments))
