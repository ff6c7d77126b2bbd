"""Holds the reads that were begun for the next batch, and gives each only to the very same read.

A read is known by a key, which has all that its result depends on but the files' contents. Those
are known by their versions, which are taken before the read and again when it is asked for. So
whatever changes in between makes a miss, and the batch is then made as if nothing had been read.
"""

import os
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np

from stoker.arrays import Ints
from stoker.datasets.fetcher import Filling
from stoker.errors import NoFastPath
from stoker.runtime.threads import Task, current_pool
from stoker.storage import small_files
from stoker.storage.change_time import is_settled
from stoker.storage.paths import Paths

# Roughly how many bytes take a microsecond.
COPIED_BYTES, RENDERED_BYTES, INFLATED_BYTES, IMAGE_FILE_BYTES = 10_000, 3000, 500, 80


@dataclass
class Work:
    """The microseconds of a batch that could be spent ahead, to judge by its bytes."""

    reading: float = 0
    after_draws: float = 0  # which needs to know the state of torch's generator
    files: int = 0


@dataclass
class ReadsAhead:
    """Serves one epoch. Only the loop's thread calls it."""

    filling: Filling = nullcontext
    is_rehearsing: bool = False  # whether reads are only to be begun
    foresees_draws: bool = False  # whether torch's generator is likely to stay as it is
    work: Work = field(default_factory=Work)  # of this batch so far
    _tasks: dict[Hashable, "Task[_Outcome | None]"] = field(default_factory=dict)
    _has_missed: bool = False

    @property
    def has_reads(self) -> bool:
        return bool(self._tasks)

    def count(self, reading: float, files: int, after_draws: float = 0) -> None:
        self.work.reading += reading
        self.work.after_draws += after_draws
        self.work.files += files

    def refuse_in_rehearsal(self) -> None:
        if self.is_rehearsing:
            raise NoFastPath("a rehearsal waits for no result")

    def begin(self, key: Hashable, files: Sequence[Paths], work: Callable[[], object]) -> None:
        """Have the pool call `work`, which must touch nothing that the user can reach."""
        if (key := _with_names(key, files)) not in self._tasks:
            with current_pool() as pool:
                self._tasks[key] = pool.submit(
                    partial(_run, work, files, self.filling, np.geterr())
                )

    def take(self, key: Hashable, files: Sequence[Paths]) -> Any:
        """Return the result of the same read of the same files, or None."""
        if not self._tasks or (task := self._tasks.pop(_with_names(key, files), None)) is None:
            return None
        now, outcome = list(map(small_files.versions, files)), task.result()
        if outcome is not None and outcome.result is not None and outcome.errors == np.geterr():
            if all(map(np.array_equal, outcome.versions, now)):
                return outcome.result
        self._has_missed = True
        return None

    def end_batch(self) -> bool:
        """Drop the reads that nothing has asked for, and return whether any work was wasted."""
        was_wasted = self._has_missed or bool(self._tasks)
        self._tasks, self._has_missed = {}, False
        return was_wasted


def absolute(paths: Sequence[Any]) -> Paths:
    """Return paths that mean the same on the pool, whatever the loop's `chdir` does meanwhile."""
    found = Paths(paths)
    if os.sep == "/" and (found.text[found.starts[:-1]] == ord("/")).all():
        return found
    folder = os.getcwd()
    return Paths(os.path.join(folder, path) for path in paths)


def _with_names(key: Hashable, files: Sequence[Paths]) -> Hashable:
    return key, *(paths.text.tobytes() for paths in files)


def settled_versions(paths: Paths) -> Ints:
    """Return the files' versions, or raise if one could change and keep its version."""
    versions = small_files.versions(paths)
    if not all(starmap(is_settled, versions[:, 2:].tolist())):
        raise NoFastPath("a file has only just changed, or is mapped for writing")
    return versions


@dataclass(frozen=True)
class _Outcome:
    """A read's result, and the versions of files and NumPy's `errors` that it was made under."""

    result: object
    versions: list[Ints]
    errors: Any


def _run(
    work: Callable[[], object], files: Sequence[Paths], filling: Filling, errors: Any
) -> _Outcome | None:
    try:
        versions = list(map(settled_versions, files))
        with np.errstate(**errors), filling():
            return _Outcome(work(), versions, errors)
    except Exception:  # it is raised in its turn, if it is still true then
        return None
