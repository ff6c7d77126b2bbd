"""`stoker doctor`: runs a script until its loop has run for a while, then examines its loaders."""

import io
import os
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any
from unittest import mock

from torch.utils import data

from stoker.cli.outcome import Outcome, UsageError, capitalized
from stoker.diagnosis import bare_reads, user_lines
from stoker.diagnosis.doctor import examine, require_profiler
from stoker.diagnosis.report import Report
from stoker.diagnosis.user_lines import Line
from stoker.loader.loader import DataLoader


class _StopScript(BaseException):
    """Ends the script. As a `BaseException`, it gets past the script's `except Exception`."""


@dataclass
class _LoaderUse:
    """A loader of the script's, and the line that first iterates over it."""

    loader: Any
    line: Line | None
    steps: list[float] = field(default_factory=list)  # the time between a batch and the next call


@dataclass
class _LoopWatcher:
    """Times the script's loops, and ends it once they have had a quarter of `seconds`."""

    seconds: float
    patches: ExitStack = field(default_factory=ExitStack)
    uses: dict[int, _LoaderUse] = field(default_factory=dict)  # by the loader's id
    reports: list[tuple[_LoaderUse, Report]] = field(default_factory=list)
    spent: float = 0.0
    process: int = field(default_factory=os.getpid)

    def patch(self, kind: Any) -> None:
        """Patches a loader class's `__iter__`, so that the script's loops over it are timed."""
        original = kind.__iter__

        def watched(loader: Any) -> Any:
            called_by_stoker = sys._getframe(1).f_globals["__name__"].startswith("stoker.")
            # Stoker's inner loaders, and loops in child processes, are not the script's.
            if called_by_stoker or os.getpid() != self.process:
                return original(loader)
            use = self.uses.setdefault(id(loader), _LoaderUse(loader, user_lines.caller()))
            return _SizedIterator(self._batches(original(loader), use), loader)

        self.patches.enter_context(mock.patch.object(kind, "__iter__", watched))

    def _batches(self, iterator: Iterator[Any], use: _LoaderUse) -> Iterator[Any]:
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
                raise _StopScript

    def note_row_read(self, reads: bare_reads.RowReads) -> None:
        """Ends a script that has spent its time on h5py, with no loader in sight."""
        if not self.uses and reads.seconds > self.seconds / 2 and os.getpid() == self.process:
            raise _StopScript

    def examine(self) -> None:
        """Reports on each loader that was used, unless that has been done."""
        self.patches.close()
        if self.reports:
            return
        for use in self.uses.values():
            step = statistics.median(use.steps) if use.steps else None
            report = examine(use.loader, step, self.seconds / len(self.uses), use.line)
            self.reports.append((use, report))


@dataclass
class _SizedIterator(Iterator[Any]):
    """Wraps the timed batches in an iterator that has a length, as PyTorch's iterators do."""

    batches: Iterator[Any]
    loader: Any

    def __next__(self) -> Any:
        return next(self.batches)

    def __len__(self) -> int:
        return len(self.loader)


def run(options: Namespace) -> Outcome:
    script = options.script
    if not os.path.isfile(script):  # noqa: TID251 (not data)
        raise UsageError(f"{script}: no such script")
    require_profiler()
    watch = _LoopWatcher(options.seconds)
    path = [os.path.dirname(os.path.abspath(script)), *sys.path]
    with (
        mock.patch.multiple(sys, argv=[script, *options.arguments], path=path),
        _as_main(os.path.abspath(script)) as main,
        redirect_stdout(sys.stderr),
        watch.patches,
    ):
        watch.patch(data.DataLoader)
        watch.patch(DataLoader)
        reads = watch.patches.enter_context(bare_reads.watching_rows(watch.note_row_read))
        failure = _run_script(main)
        watch.examine()
    if not watch.reports and (report := bare_reads.report_on(reads)):
        first = report.findings[0]
        watch.reports.append(
            (_LoaderUse(None, Line(first.file or script, first.line or 0)), report)
        )
    if not watch.reports:
        raise UsageError(failure or f"{script} ended without iterating over a DataLoader")
    return _outcome(script, failure, watch.reports)


@contextmanager
def _as_main(script: str) -> Iterator[ModuleType]:
    """Makes a module for the script `__main__`, where spawned workers look for its classes.

    `runpy` would take it away again when the script ends, before its loaders are examined.
    """
    main, before = ModuleType("__main__"), sys.modules["__main__"]
    main.__file__, sys.modules["__main__"] = script, main
    try:
        yield main
    finally:
        sys.modules["__main__"] = before


def _run_script(main: ModuleType) -> str | None:
    """Runs the script, and returns how it failed, or None."""
    try:
        with io.open_code(str(main.__file__)) as file:
            code = compile(file.read(), str(main.__file__), "exec", dont_inherit=True)
        exec(code, vars(main))
    except _StopScript:
        pass
    except SystemExit as end:
        if end.code:
            return f"the script exited with {end.code!r}"
    except Exception as error:
        line = user_lines.raised_at(error)
        where = f" (at {line.file}:{line.number})" if line else ""
        return f"the script raised {type(error).__name__}: {error}{where}"
    return None


def _outcome(script: str, failure: str | None, reports: list[tuple[_LoaderUse, Report]]) -> Outcome:
    lines = [capitalized(failure), ""] if failure else []
    loaders = []
    for use, report in reports:
        file, number = use.line or (script, 0)
        subject = "The loop" if use.loader is None else "The loader"
        short = file.removeprefix(os.path.join(os.getcwd(), ""))
        lines += [f"{subject} at {short}:{number}", *repr(report).split("\n"), ""]
        loaders.append({"file": file, "line": number, **report.to_dict()})
    failed = failure or any(report.status in ("raises", "hangs") for _, report in reports)
    return Outcome({"error": failure, "loaders": loaders}, lines[:-1], 1 if failed else 0)
