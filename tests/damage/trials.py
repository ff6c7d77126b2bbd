"""Reads bad input in every way, in forked processes under caps on memory and time. Linux only."""

import faulthandler
import multiprocessing
import re
import resource
import signal
import tempfile
import traceback
from functools import partial
from itertools import islice
from typing import NamedTuple

import psutil

import stoker

ADDRESS_SPACE, RESIDENT, SECONDS = 3 << 30, 1 << 30, 30  # that one case may add, and take


class Outcome(NamedTuple):
    """What came of a case. Faults with one cause have the same `fault`, whatever their `detail`."""

    refusal: str | None = None
    fault: str | None = None
    detail: str = ""


def reads(source, **options):
    """Yield the ways in which an input is read. Each must be tried before the next is asked for."""
    table, opened = partial(stoker.open, source, **options), []

    def stream():
        try:
            return list(stoker.stream(source, **options))
        except (stoker.DataError, ValueError, TypeError) as error:
            if "stoker.open" not in str(error):  # else this format has no stream
                raise

    yield lambda: opened.append(table())
    if opened:
        yield lambda: len(opened[0]) and opened[0][0]
        yield lambda: table()[:]
        yield lambda: list(islice(stoker.DataLoader(opened[0], 2, collate_fn=list), 3))
    yield stream


def outcome_of(attempts):
    """Each attempt must succeed, or raise a `DataError` that names a file."""
    refusal = None
    for attempt in attempts:
        try:
            attempt()
        except Exception as error:
            # Text is decoded as it is handed over, where its file is no longer known.
            if isinstance(error, stoker.DataError) and (error.path or "not UTF-8" in str(error)):
                refusal = refusal or str(error)
                continue
            frames = traceback.extract_tb(error.__traceback__)
            last = [f for f in frames if "/stoker/" in f.filename][-1:] or frames[-1:]
            where = f"{last[0].filename.rpartition('/stoker/')[2]}:{last[0].lineno}"
            return Outcome(None, f"{type(error).__name__} at {where}", traceback.format_exc())
    return Outcome(refusal)


class Sandbox:
    """Calls `attempts_for(*case)` and its attempts in a child, which is replaced after a fault."""

    def __init__(self, attempts_for):
        self._attempts_for, self._child = attempts_for, None

    def __enter__(self):
        self._stacks = tempfile.TemporaryFile("a+")
        return self

    def __exit__(self, *_):
        self._stop()
        self._stacks.close()

    def run(self, *case):
        if self._child is None:
            self._pipe, theirs = multiprocessing.Pipe()
            self._child = multiprocessing.get_context("fork").Process(
                None, self._serve, "", [theirs]
            )
            self._child.start()
            theirs.close()
        self._pipe.send(case)
        try:
            outcome = self._pipe.recv()
        except EOFError:
            outcome = self._cause_of_death()
        if outcome.fault:
            self._stop()
        return outcome

    def _stop(self):
        if self._child is not None:
            self._child.kill()
            self._child.join()
            self._pipe.close()
            self._child = None

    def _cause_of_death(self):
        self._child.join()
        self._stacks.seek(0)
        stacks, code = self._stacks.read(), self._child.exitcode
        self._stacks.truncate(0)
        current = stacks.rpartition("Current thread")[2]
        where = re.search(r'/stoker/(\S+)", line (\d+)', current)
        kind = "hang" if code == -signal.SIGALRM else f"exit {code}"
        return Outcome(None, f"{kind} at {':'.join(where.groups()) if where else '?'}", stacks)

    def _serve(self, pipe):
        self._pipe.close()
        faulthandler.enable(self._stacks)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.register(signal.SIGALRM, self._stacks, chain=True)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        while True:
            case, used = pipe.recv(), psutil.Process().memory_info()
            resource.setrlimit(resource.RLIMIT_AS, (used.vms + ADDRESS_SPACE, -1))
            before = _peak()
            signal.alarm(SECONDS)
            outcome = outcome_of(self._attempts_for(*case))
            signal.alarm(0)
            if not outcome.fault and _peak() > max(before, used.rss + RESIDENT):
                outcome = Outcome(None, f"memory in {case[0]}", f"{_peak() - used.rss:,} bytes")
            pipe.send(outcome)


def _peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
