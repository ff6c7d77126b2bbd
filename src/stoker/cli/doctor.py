"""`stoker doctor`: runs a script until its loop has run for a while, then examines its loaders."""

import os
import runpy
import statistics
import sys
import time
import traceback
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from torch.utils import data

from stoker.cli.main import Mistake, Outcome
from stoker.diagnosis import places
from stoker.diagnosis.doctor import examine
from stoker.diagnosis.places import Line
from stoker.diagnosis.report import Report
from stoker.loader.loader import DataLoader


class _Enough(BaseException):
    """Ends the script."""


@dataclass
class _Use:
    loader: Any
    line: Line | None
    steps: list[float] = field(default_factory=list)  # the time between a batch and the next call


@dataclass
class _Watch:
    seconds: float
    stack: ExitStack
    uses: dict[int, _Use] = field(default_factory=dict)
    reports: list[tuple[_Use, Report]] = field(default_factory=list)
    spent: float = 0.0

    def patch(self, kind: Any) -> None:
        original, process = kind.__iter__, os.getpid()

        def watched(loader: Any) -> Any:
            inner = sys._getframe(1).f_globals["__name__"].startswith("stoker.")
            if inner or os.getpid() != process:
                return original(loader)
            use = self.uses.setdefault(id(loader), _Use(loader, places.caller()))
            return _Watched(self._batches(original(loader), use), loader)

        self.stack.enter_context(mock.patch.object(kind, "__iter__", watched))

    def _batches(self, iterator: Iterator[Any], use: _Use) -> Iterator[Any]:
        asked = time.perf_counter()
        for batch in iterator:
            given = time.perf_counter()
            yield batch
            self.spent += time.perf_counter() - asked
            asked = time.perf_counter()
            use.steps.append(asked - given)
            if self.spent > self.seconds / 4 and len(use.steps) > 1:
                del iterator, batch
                self.examine()  # now, while the script's temporary files are still there
                raise _Enough

    def examine(self) -> None:
        self.stack.close()
        for use in self.uses.values() if not self.reports else ():
            step = statistics.median(use.steps) if use.steps else None
            self.reports.append(
                (use, examine(use.loader, step, self.seconds / len(self.uses), use.line))
            )


@dataclass
class _Watched(Iterator[Any]):
    batches: Iterator[Any]
    loader: Any

    def __next__(self) -> Any:
        return next(self.batches)

    def __len__(self) -> int:
        return len(self.loader)


def run(options: Namespace) -> Outcome:
    script, failure = options.script, None
    if not os.path.isfile(script):
        raise Mistake(f"{script}: no such script")
    watch = _Watch(options.seconds, ExitStack())
    path = [os.path.dirname(os.path.abspath(script)), *sys.path]
    with (
        mock.patch.multiple(sys, argv=[script, *options.arguments], path=path),
        redirect_stdout(sys.stderr),
        watch.stack,
    ):
        watch.patch(data.DataLoader)
        watch.patch(DataLoader)
        try:
            runpy.run_path(os.path.abspath(script), run_name="__main__")
        except _Enough:
            pass
        except SystemExit as end:
            failure = f"the script exited with {end.code!r}" if end.code else None
        except Exception as error:
            line = places.users_line(
                [(f.filename, f.lineno or 0) for f in traceback.extract_tb(error.__traceback__)]
            )
            failure = f"the script raised {type(error).__name__}: {error}" + (
                f" (at {line.file}:{line.number})" if line else ""
            )
        watch.examine()
    if not watch.reports:
        raise Mistake(failure or f"{script} ended without iterating over a DataLoader")
    lines, values = [f"{failure[0].upper()}{failure[1:]}", ""] if failure else [], []
    for use, report in watch.reports:
        file, number = use.line or (script, 0)
        lines += [f"The loader at {os.path.relpath(file)}:{number}", *repr(report).split("\n"), ""]
        values.append({"file": file, "line": number, **report.to_dict()})
    unwell = failure or any(report.status in ("raises", "hangs") for _, report in watch.reports)
    return Outcome({"error": failure, "loaders": values}, lines[:-1], int(bool(unwell)))
