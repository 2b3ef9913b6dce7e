"""The command line. Each command imports what it needs only when it runs, so --help is instant."""

import argparse
import logging
import sys
from collections.abc import Sequence

from rlpack import __version__
from rlpack.cli import export, inspect, train
from rlpack.errors import RlpackError

INTERRUPTED = 130  # as a shell reports Ctrl-C


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A failure that rlpack has a name for ends in one message, and status 1."""
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if rest:
        # argparse takes only one run of positionals, but overrides may follow an option too.
        are_overrides = options.command is train.run and not any(word[:1] == "-" for word in rest)
        if not are_overrides:
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        options.overrides += rest

    log = logging.getLogger("rlpack")
    log.handlers = [logging.StreamHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)
    try:
        options.command(options)
    except (RlpackError, ValueError, OSError) as error:
        sys.exit(f"rlpack: error: {error}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rlpack", description="Sequence packing for LLM reinforcement learning."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (train, inspect, export):
        command.add_parser(commands)
    return parser
