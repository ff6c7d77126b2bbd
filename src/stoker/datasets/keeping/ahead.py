"""Runs the chains of coming rows on the thread pool, while the training loop does its step.

A row that had to read its files leaves a log of its steps. For a coming row, the steps whose
arguments have never varied are made again, from the path that this row is likely to read. The
results go by their keys, so a wrong guess is only a miss.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from stoker.datasets.keeping import keys
from stoker.datasets.keeping.chains import Chains, FixedPlace, Link, Logged, Ready, Shared
from stoker.datasets.keeping.deferred import Container
from stoker.datasets.keeping.known import KnownFunctions
from stoker.datasets.keeping.records import FRESH, Record
from stoker.datasets.keeping.shelf import Shelf
from stoker.datasets.keeping.tokenizers import TokenizerKeys
from stoker.datasets.keeping.values import NOTHING, Ledger, Value
from stoker.runtime import budget
from stoker.runtime.threads import Task, current_pool

# For some rows, each call of a reader that they will make, with a path for each row
Scout = Callable[..., list[tuple[Any, list[Any]]]]

_MOST_BYTES = 256 << 20
_LEAST_FILE_BYTES = 16 << 10  # a smaller file is read before a thread has woken up
_ROWS_PER_SCOUTING = 32


@dataclass(frozen=True)
class _Template:
    """The steps from one reader on. `needed` has the keys of those whose results were used."""

    steps: list[Logged]
    needed: set[bytes]
    kept: set[bytes]  # those that left the chain
    size: int  # of those results, in bytes


class ReadAhead:
    """Serves one epoch."""

    def __init__(self, scout: Scout, functions: KnownFunctions, shelf: Shelf | None) -> None:
        self._scout = partial(scout, is_reader=functions.is_reader)
        self._shared, self._shelf = Shared(functions, TokenizerKeys()), shelf
        self._templates: dict[tuple[int, int], _Template] = {}  # by reader, and which of its calls
        self._planned: dict[str, _Template] = {}  # by path, in the order of the rows
        self._tasks: dict[str, tuple[Task[Ready], int]] = {}  # likewise, with their sizes
        self._bytes = self._rows_scouted = self._misses = self._rows_seen = 0

    @property
    def wants_log(self) -> bool:
        """Whether to learn from the next row that reads. The second one shows what varies."""
        return self._rows_seen in (1, 7) or self._rows_seen % 128 == 127

    def learn(self, row: Any, chains: Chains) -> None:
        """Count a row that has had to read, and take the templates from its log if it has one."""
        self._rows_seen += 1
        if not (templates := _templates_of(chains)):
            return
        counts: dict[int, int] = {}
        for function, paths in self._scout([row]):
            number = counts[id(function)] = counts.get(id(function), 0) + 1
            if template := templates.get(keys.path_of(paths[0]) or ""):
                self._templates[id(function), number] = template

    def plan(self, position: int, rows: Callable[[], list[Any]]) -> None:
        """Go on from the row at this position of the epoch. `rows` gives those from there on."""
        if not self._templates or self._misses > _ROWS_PER_SCOUTING:
            return
        if self._rows_scouted - position < _ROWS_PER_SCOUTING or not self._planned:
            done = max(self._rows_scouted - position, 0)
            coming = rows()[done:]
            if len(coming) >= _ROWS_PER_SCOUTING / 2 or done <= 4:
                self._rows_scouted = position + done + len(coming)
                self._plan(coming)
        room = min(_MOST_BYTES, budget.free() // 8)
        if self._planned and self._bytes < room:
            with current_pool() as pool:
                while self._planned and self._bytes < room:
                    template = self._planned.pop(path := next(iter(self._planned)))
                    task = pool.submit(partial(self._read, template, path))
                    self._tasks[path] = task, template.size
                    self._bytes += template.size

    def _plan(self, rows: list[Any]) -> None:
        reads, counts = [], dict[int, int]()
        for function, paths in self._scout(rows) if rows else ():
            number = counts[id(function)] = counts.get(id(function), 0) + 1
            if (template := self._templates.get((id(function), number))) is not None:
                reads += [(at, keys.path_of(path), template) for at, path in enumerate(paths)]
        for _, path, template in sorted(reads, key=lambda read: read[0]):
            if path is not None and path not in self._tasks:
                self._planned.setdefault(path, template)

    def take(self, path: str) -> Ready:
        """Return what has been read ahead from a file, and drop the guesses that were passed by."""
        if path not in self._tasks:
            self._planned.pop(path, None)
            return {}
        earlier = list(self._tasks)
        for stale in earlier[: max(earlier.index(path) - _ROWS_PER_SCOUTING, 0)]:
            self._bytes -= self._tasks.pop(stale)[1]
            self._misses += 1
        task, size = self._tasks.pop(path)
        self._bytes -= size
        return task.result()

    def _read(self, template: _Template, path: str) -> Ready:
        chains = Chains(self._shared, Ledger(self._shelf))
        results: dict[bytes | None, Any] = {}
        try:
            for key, step, *_ in template.steps:
                args = (path, *step.args[1:]) if step.file else _resolved(step.args, results)
                keywords = _resolved(step.keywords, results)
                results[key] = chains.call(FixedPlace(step.invoke), step.known, args, keywords)
                if type(results[key]) is Container:  # its parts have been taken as well
                    parts = [x.key for x in template.steps if x.step.args[:1] == (Link(key),)]
                    results.update(zip(parts, results[key].items, strict=True))
            for value in map(results.get, template.kept):
                if type(value) is Value and self._shelf is not None and self._shelf.is_open:
                    value.keep()
        except Exception:  # the row itself will meet it
            return {}
        finally:
            chains.ledger.given.clear()
        records = (each for run in chains.new.values() for each in run.items())
        ready = {key: (Record._make(record), NOTHING) for key, record in records}
        for value in map(results.get, template.needed):
            if type(value) is Value and (owner := value.owner).record.role == FRESH:
                if owner.key in ready and owner.is_private:
                    ready[owner.key] = owner.record, owner.computed
        return ready


def _templates_of(chains: Chains) -> dict[str, _Template]:
    """Return a template for each file that a row has read, by its path."""
    paths: dict[bytes | None, str] = {}
    steps: dict[str, list[Logged]] = {}
    needed = set(chains.ledger.used)
    for logged in chains.log or ():
        key, step, varies, _ = logged
        links = _links_in((step.args, step.keywords))
        if step.file:
            # An open HDF5 file would keep the user from opening it for writing.
            is_worth_it = step.file[1][2] >= _LEAST_FILE_BYTES or len(steps) > 0
            sources = {step.file[0] if is_worth_it and step.known.name != "File" else None}
        else:
            sources = {paths.get(link) for link in links}
        if varies or len(sources) != 1 or (path := sources.pop()) is None:
            needed.update(links)
        elif key not in paths:
            paths[key] = path
            steps.setdefault(path, []).append(logged)
    templates = {}
    for path, own in steps.items():
        linked = {link for each in own for link in _links_in((each.step.args, each.step.keywords))}
        wanted = {each.key for each in own if each.key in needed or each.key not in linked}
        size = sum(each.size for each in own if each.key in wanted)
        templates[path] = _Template(
            own, wanted, wanted & chains.ledger.used, max(size, _LEAST_FILE_BYTES)
        )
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
