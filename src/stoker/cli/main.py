"""Parses the command line and prints results. It imports nothing heavy until a command runs."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from stoker import __version__
from stoker.errors import DataError, printable


class Mistake(Exception):
    """One of the user's, which needs no traceback."""


@dataclass(frozen=True)
class Outcome:
    values: Any
    lines: list[str]
    status: int = 0


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        outcome = import_module(f"stoker.cli.{options.command}").run(options)
    except (DataError, Mistake, OSError, ValueError, TypeError) as error:
        print(f"stoker: {printable(str(error))}", file=sys.stderr)
        if options.json:
            print(json.dumps({"error": str(error)}))
        return 1
    except KeyboardInterrupt:
        return 130
    print(
        json.dumps(outcome.values, indent=2)
        if options.json
        else "\n".join(map(printable, outcome.lines))
    )
    return int(outcome.status)


def _positive(text: str) -> float:
    if not 0 < (value := float(text)) < float("inf"):
        raise argparse.ArgumentTypeError(f"must be positive, not {text}")
    return value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stoker",
        description="Keeps a PyTorch training loop fed, from the files that you already have.",
        epilog="Exit codes: 0 done, 1 the data or the script is at fault, 2 a wrong command line.",
    )
    parser.add_argument("--version", action="version", version=f"stoker {__version__}")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        added.add_argument(
            "--json",
            action="store_true",
            default=argparse.SUPPRESS,
            help="print the result as JSON",
        )
        return added

    info = command(
        "info", "show the fields of some data, how each is read, and the line that opens it"
    )
    bench = command("bench", "time PyTorch's loader and Stoker's on your own data")
    for each in (info, bench):
        each.add_argument("path", help="a file, a folder or a quoted glob")
        each.add_argument("--fields", nargs="+", metavar="NAME", help="the fields to read")
        each.add_argument("--group", help="a path or glob inside each HDF5 file")
        each.add_argument(
            "--rows",
            type=lambda text: int(text) if text.lstrip("-").isdigit() else text,
            help="an axis, file or group",
        )
        each.add_argument("--format", help="if it cannot be told from the file")
        each.add_argument("--dtype", help="of a headerless binary file")
    bench.add_argument("--batch-size", type=int, default=64, help="default: %(default)s")
    bench.add_argument(
        "--seconds", type=_positive, default=6, help="about how long to take (default: %(default)s)"
    )
    doctor = command(
        "doctor", "run a script until its loop has run for a while, and report on its loaders"
    )
    doctor.add_argument(
        "--seconds",
        type=_positive,
        default=10,
        help="about how long to examine them (default: %(default)s)",
    )
    doctor.add_argument("script", help="a Python file, unchanged")
    doctor.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    cache = command("cache", "list the caches on disk with their sizes, or clear them")
    cache.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    cache.add_argument("--clear", action="store_true", help="the same as the action clear")
    return parser
