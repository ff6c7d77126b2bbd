"""Implements `on_error="replace"`: finds the bad rows of a batch and reads others instead."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.arrays import Ints
from stoker.batch import keys
from stoker.errors import DataError
from stoker.loader.jobs import Failure, Job, Recipe
from stoker.query import plan
from stoker.runtime.notices import log

_MIN_TRIES = 60  # after so many replacements for a batch, it gives up if over 90% were bad too

PickReplacements = Callable[[Any], Ints | None]


@dataclass(frozen=True)
class BadRowReplacer:
    """Replaces the rows that cannot be read with random others, and logs each error once.

    `pick_replacements` maps numbers in [0, 1) to rows of the epoch. If it returns None,
    replacements come from the batch itself.
    """

    pick_replacements: PickReplacements
    warned: set[Any]

    def rows(
        self, rows: Ints, key: np.uint64, check: Callable[[int, int], Exception | None]
    ) -> Ints | None:
        """Returns the rows with each bad one replaced, or None if no row fails by itself.

        `check` takes a slot in the batch and a row, and returns the error of reading it, if any.
        `key` decides the replacements.
        """
        errors = {slot: check(slot, row) for slot, row in enumerate(rows.tolist())}
        bad = {slot: error for slot, error in errors.items() if error is not None}
        replaced = rows.copy()
        tries = failures = 0
        for slot, first in bad.items():
            error: Exception | None = first
            while error is not None:
                self._log(error, int(replaced[slot]))
                if tries >= _MIN_TRIES and failures > 0.9 * tries:
                    raise _too_many(failures, tries, first) from first
                draw = keys.uniform(key, np.array([tries]))
                picked = self.pick_replacements(draw)
                replaced[slot] = rows[int(draw[0] * len(rows))] if picked is None else picked[0]
                error = check(slot, int(replaced[slot]))
                tries += 1
                if error is not None:
                    failures += 1
        return replaced if bad else None

    def batch(self, recipe: Recipe, job: Job, failure: Failure, bad: type[Exception]) -> Any:
        """Runs a table's failed job again with the rows replaced that raise `bad`. It may fail."""
        assert job.keys is not None
        request = recipe.request(job)

        def check(slot: int, row: int) -> Exception | None:
            try:
                plan.read(recipe.step, request.part(np.array([slot])).at(np.array([row])))
            except bad as error:
                return error
            return None

        try:
            rows = self.rows(job.rows, job.keys[0], check)
            if rows is None:
                return failure
            job = replace(job, rows=rows)
            return recipe.finish(job, recipe.plan(job))
        except Exception as error:
            return Failure(error)

    def _log(self, error: Exception, row: int) -> None:
        known = isinstance(error, DataError) and error.path is not None
        subject = str(error) if known else f"index {row}: {type(error).__name__}: {error}"
        if subject not in self.warned:
            self.warned.add(subject)
            log.warning("Replacing a bad row. %s", subject)


def _too_many(failures: int, tries: int, first: Exception) -> DataError:
    return DataError(
        f"{failures} of the {tries} rows tried are bad, too many to replace. "
        f"The first: {first.args[0] if first.args else first}",
        path=getattr(first, "path", None),
        field=getattr(first, "field", None),
        row=getattr(first, "row", None),
    )
