"""Parses the command line and prints results. It imports nothing heavy until a command runs."""

import argparse
import json
import sys
from collections.abc import Sequence
from importlib import import_module
from io import TextIOWrapper

from stoker import __version__
from stoker.cli.outcome import Outcome, UsageError, capitalized
from stoker.errors import DataError, printable

_COMMANDS = {
    "info": "show the fields of some data, how each is read, and the line that opens it",
    "bench": "time PyTorch's loader and Stoker's on your own data",
    "doctor": "run a script until its loop has run for a while, and report on its loaders",
    "cache": "list the caches on disk with their sizes, or clear them",
    "compile": "compile all kernels now, as for a container image",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the `stoker` command, and returns its exit code."""
    if isinstance(sys.stdout, TextIOWrapper):  # on Windows a pipe has a code page with few letters
        sys.stdout.reconfigure(errors="backslashreplace")
    options = _parser().parse_args(arguments)
    try:
        outcome: Outcome = import_module(f"stoker.cli.{options.command}").run(options)
    except (DataError, UsageError, ImportError, OSError, ValueError, TypeError) as error:
        print(f"stoker: {printable(str(error))}", file=sys.stderr)
        if options.json:
            print(json.dumps({"error": str(error)}))
        return 1
    except KeyboardInterrupt:
        return 130  # 128 + SIGINT, as shells report it
    if options.json:
        print(json.dumps(outcome.values, indent=2))
    else:
        print("\n".join(map(printable, outcome.lines)))
    return outcome.status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stoker",
        description="Keeps a PyTorch training loop fed, from the files that you already have.",
        epilog="Exit codes: 0 done, 1 the data or the script is at fault, 2 a wrong command line.",
    )
    parser.add_argument("--version", action="version", version=f"stoker {__version__}")
    _add_json(parser, default=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str) -> argparse.ArgumentParser:
        summary = _COMMANDS[name]
        added = commands.add_parser(name, help=summary, description=f"{capitalized(summary)}.")
        _add_json(added, default=argparse.SUPPRESS)  # or it would undo one before the command
        return added

    _add_data(command("info"))

    bench = command("bench")
    _add_data(bench)
    bench.add_argument("--batch-size", type=int, default=64, help="default: %(default)s")
    _add_seconds(bench, 6, "about how long to take")

    doctor = command("doctor")
    _add_seconds(doctor, 10, "about how long to examine them")
    doctor.add_argument("script", help="a Python file, unchanged")
    doctor.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")

    command("compile")

    cache = command("cache")
    cache.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    cache.add_argument("--clear", action="store_true", help="the same as the action clear")
    return parser


def _add_json(parser: argparse.ArgumentParser, default: object) -> None:
    purpose = "print the result as JSON"
    parser.add_argument("--json", action="store_true", default=default, help=purpose)


def _add_seconds(parser: argparse.ArgumentParser, default: int, purpose: str) -> None:
    purpose += " (default: %(default)s)"
    parser.add_argument("--seconds", type=_positive, default=default, help=purpose)


def _add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a file, a folder, a URL or a quoted glob")
    parser.add_argument("--fields", nargs="+", metavar="NAME", help="the fields to read")
    parser.add_argument("--group", help="a path or glob inside each HDF5 file")
    parser.add_argument("--rows", type=_axis_or_word, help="an axis, file or group")
    parser.add_argument("--format", help="if it cannot be told from the file")
    parser.add_argument("--dtype", help="of a headerless binary file")


def _axis_or_word(text: str) -> int | str:
    return int(text) if text.lstrip("-").isdigit() else text


def _positive(text: str) -> float:
    if not 0 < (value := float(text)) < float("inf"):
        raise argparse.ArgumentTypeError(f"must be positive, not {text}")
    return value
