"""Runs the chains of coming rows on the thread pool, while the training loop does its step.

A trial row leaves a log of its steps. For a coming row, those whose arguments have never varied are
made again, from the path that this row is likely to read. The results go by their keys, so a wrong
guess is only a miss.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from stoker.datasets.keeping import keys
from stoker.datasets.keeping.chains import Chains, Link, Logged, Shared
from stoker.datasets.keeping.deferred import Container
from stoker.datasets.keeping.journal import Ready
from stoker.datasets.keeping.known import KnownFunctions
from stoker.datasets.keeping.lineages import Lineage
from stoker.datasets.keeping.records import FRESH
from stoker.datasets.keeping.shelf import Shelf
from stoker.datasets.keeping.tokenizers import TokenizerKeys
from stoker.datasets.keeping.values import Ledger, Value
from stoker.runtime import budget
from stoker.runtime.threads import Task, check_stopped, current_pool

# For some rows, each call of a reader that they will make, with a path for each row
Scout = Callable[..., list[tuple[Any, list[Any]]]]

_MOST_BYTES = 256 << 20
_BYTES_PER_THREAD = 1 << 20  # of a read. Over smaller ones, threads only contend for the GIL.
_MOST_MISSES = 32
# What may run while the loop does anything. A reader that maps its file would kill the process if
# the loop rewrote that, and scikit-image's `catch_warnings` would mix its filters with the loop's.
_READERS = {"PIL", "cv2", "io", "librosa", "numpy", "soundfile"}
_OTHERS = _READERS | {"json", "operator", "scipy", "torch", "torchvision"}
_MAPPED_SUFFIXES = (".bmp", ".pbm", ".pgm", ".pnm", ".ppm", ".tif", ".tiff")


@dataclass(frozen=True)
class _Template:
    """The steps from one reader on, and the keys of those whose results the row has used."""

    steps: list[Logged]
    needed: set[bytes]
    kept: set[bytes]  # those among them that left the chain
    size: int  # of their results, in bytes


class ReadAhead:
    """Serves one epoch."""

    def __init__(self, scout: Scout, functions: KnownFunctions, shelf: Shelf | None) -> None:
        self._scout, self._shelf = partial(scout, is_reader=functions.is_reader), shelf
        self._shared = Shared(functions, TokenizerKeys(), Lineage(), shelf)
        self._templates: dict[tuple[int, int], _Template] = {}  # by reader, and which of its calls
        self._planned: dict[str, _Template] = {}  # by path, in the order of the rows
        self._tasks: dict[str, tuple[Task[Ready | None], int]] = {}  # likewise, with their sizes
        self._bytes = self._rows_scouted = self._misses = 0
        self._room = min(_MOST_BYTES, budget.free() // 8)

    @property
    def is_of_use(self) -> bool:
        return bool(self._templates) and self._misses < _MOST_MISSES

    def learn(self, row: Any, chains: Chains) -> None:
        """Take the templates from the log of a row."""
        if templates := _templates_of(chains):
            for call, paths in self._reads([row]):
                if template := templates.get(keys.path_of(paths[0]) or ""):
                    self._templates[call] = template

    def _reads(self, rows: list[Any]) -> list[tuple[tuple[int, int], list[Any]]]:
        reads = self._scout(rows)
        readers = [id(function) for function, _ in reads]
        return [((x, readers[:n].count(x)), reads[n][1]) for n, x in enumerate(readers)]

    def plan(self, position: int, rows: list[Any]) -> None:
        """Begin to read for the coming rows, of which the first is at this place in the epoch."""
        if new := rows[max(self._rows_scouted - position, 0) :]:
            self._rows_scouted = position + len(rows)
            self._plan(new)
        tasks, size = [], 0
        while self._planned and self._bytes + size < self._room:
            template = self._planned.pop(path := next(iter(self._planned)))
            tasks.append(Task(partial(self._read, template, path)))
            self._tasks[path] = tasks[-1], template.size
            size += template.size
        self._bytes += size
        if tasks:
            with current_pool() as pool:
                count = min(pool.size, 1 + size // len(tasks) // _BYTES_PER_THREAD)
                for first in range(count):
                    pool.submit(partial(_run_all, tasks[first::count]))

    def _plan(self, rows: list[Any]) -> None:
        reads = [
            (position, keys.path_of(path), template)
            for call, paths in self._reads(rows)
            if (template := self._templates.get(call))
            for position, path in enumerate(paths)
        ]
        for _, path, template in sorted(reads, key=lambda read: read[0]):
            if path and path not in self._tasks and not path.lower().endswith(_MAPPED_SUFFIXES):
                self._planned.setdefault(path, template)

    def take(self, path: str) -> Ready | None:
        """Return what has been read ahead from a file, and drop the guesses that were passed by."""
        if path not in self._tasks:
            self._planned.pop(path, None)
            return None
        earlier = list(self._tasks)
        for stale in earlier[: max(earlier.index(path) - _MOST_MISSES, 0)]:
            self._bytes -= self._tasks.pop(stale)[1]
            self._misses += 1
        task, size = self._tasks.pop(path)
        self._bytes -= size
        return task.result()

    def _read(self, template: _Template, path: str) -> Ready | None:
        chains = Chains(self._shared, ledger := Ledger(is_ahead=True))
        results: dict[bytes | None, Any] = {}
        try:
            # Or a `chdir` by the loop could come between the file's version and its content.
            chains.spelling, path = path, os.path.realpath(path)
            for key, step, *_ in template.steps:
                if key in results:
                    continue
                args = (path, *step.args[1:]) if step.file else _resolved(step.args, results)
                keywords = _resolved(step.keywords, results)
                results[key] = chains.call(None, step.invoke, step.known, args, keywords)
                if type(results[key]) is Container:  # its parts have been taken as well
                    parts = [x.key for x in template.steps if _links_in(x.step.args) == [key]]
                    results.update(zip(parts, results[key].items, strict=True))
            if not chains.are_files_unchanged():
                return None
            for value in map(results.get, template.kept):
                if type(value) is Value and self._shelf is not None and self._shelf.is_open:
                    value.keep()
        except Exception:  # the row itself will meet it
            return None
        finally:
            ledger.end_row()
        runs = chains.journal.new.values()
        ready = Ready({key: x for run in runs for key, x in run.items()}, {})
        for value in map(results.get, template.needed):
            if type(value) is Value and (owner := value.owner).record.role == FRESH:
                if owner.key is not None and owner.key in ready.records and owner.is_private:
                    ready.contents[owner.key] = owner.quickest_form()
        chains.journal.finish()
        return ready


def _run_all(tasks: list[Task[Ready | None]]) -> None:
    while tasks:
        check_stopped()
        tasks.pop(0).run()


def _templates_of(chains: Chains) -> dict[str, _Template]:
    """Return a template for each file that a row has read, by its path."""
    paths: dict[bytes | None, str] = {}
    steps: dict[str, list[Logged]] = {}
    needed = set(chains.ledger.used)
    for logged in chains.log:
        key, step, lineage, _ = logged
        links = _links_in((step.args, step.keywords))
        sources = {step.file[0]} if step.file else {paths.get(link) for link in links}
        package = step.known.call.module.partition(".")[0]
        is_safe = package in (_READERS if step.file else _OTHERS)
        if not is_safe or lineage.varies or len(sources) != 1 or (path := sources.pop()) is None:
            needed.update(links)
        elif key not in paths:
            paths[key] = path
            steps.setdefault(path, []).append(logged)
    templates = {}
    for path, own in steps.items():
        linked = {link for each in own for link in _links_in((each.step.args, each.step.keywords))}
        wanted = {each.key for each in own if each.key in needed or each.key not in linked}
        if size := sum(each.size for each in own if each.key in wanted):
            templates[path] = _Template(own, wanted, wanted & chains.ledger.used, size)
    return templates


def _links_in(value: Any) -> list[Any]:
    if type(value) is Link:
        return [value.key]
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    return [key for each in items for key in _links_in(each)]


def _resolved(value: Any, results: dict[bytes | None, Any]) -> Any:
    if type(value) is dict:
        return {name: _resolved(each, results) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_resolved(each, results) for each in value)
    return results[value.key] if type(value) is Link else value
