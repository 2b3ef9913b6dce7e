"""`rlpack export`."""

import argparse
from pathlib import Path
from typing import Any

FORMATS = ("bf16", "fp32", "fp8", "fp8_ct", "mxfp8", "mxfp4", "nvfp4")
LONG_NAMES = {"fp8": "fp8_block", "fp8_ct": "fp8_block_ct"}


def add_parser(commands: Any) -> None:
    """Declare the command and its arguments."""
    parser = commands.add_parser("export", help="write a run's actor as a Hugging Face folder")
    parser.add_argument("run", type=Path, help="the run's output folder")
    parser.add_argument("target", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--format", choices=FORMATS, help="default: the dtype that the run computed in"
    )
    parser.add_argument("--step", type=int, help="default: the last checkpoint")
    parser.set_defaults(command=run)


def run(options: argparse.Namespace) -> None:
    """Write the folder."""
    from rlpack.trainer.exporting import export_run

    format = LONG_NAMES.get(options.format, options.format)
    export_run(options.run, options.target, format, options.step)
    print(f"wrote {options.target}")
