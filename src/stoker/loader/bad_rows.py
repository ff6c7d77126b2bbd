"""`on_error="replace"`: finds the bad rows of a batch, and puts others in their places."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.arrays import Ints
from stoker.batch import keys
from stoker.errors import DataError
from stoker.loader.jobs import Failure, Job, Recipe
from stoker.runtime.notices import log
from stoker.steps import plan

_PATIENCE = 60  # replacements that are tried before nine in ten being bad ends it

Spares = Callable[[Any], Ints | None]


@dataclass(frozen=True)
class BadRowReplacer:
    """`spares` gives rows of the epoch for uniform numbers, or None to draw on the batch itself."""

    spares: Spares
    warned: set[Any]

    def rows(
        self, rows: Ints, key: np.uint64, check: Callable[[int, int], Exception | None]
    ) -> Ints | None:
        """The rows with each bad one replaced, or None if no row is bad by itself.

        `check` takes a place in the batch and a row, and gives the error of reading it, if any.
        """
        errors = {place: check(place, row) for place, row in enumerate(rows.tolist())}
        bad = {place: error for place, error in errors.items() if error is not None}
        replaced = rows.copy()
        tries = failures = 0
        for place, first in bad.items():
            error: Exception | None = first
            while error is not None:
                self._log(error, int(replaced[place]))
                if tries >= _PATIENCE and failures > 0.9 * tries:
                    raise _too_many(failures, tries, first) from first
                draw = keys.uniform(key, np.array([tries]))
                spare = self.spares(draw)
                replaced[place] = rows[int(draw[0] * len(rows))] if spare is None else spare[0]
                error = check(place, int(replaced[place]))
                tries += 1
                if error is not None:
                    failures += 1
        return replaced if bad else None

    def batch(self, recipe: Recipe, job: Job, failure: Failure) -> Any:
        """The result of a table's failed job with its bad rows replaced, or a `Failure`."""
        assert job.keys is not None
        request = recipe.request(job)

        def check(place: int, row: int) -> Exception | None:
            try:
                plan.read(recipe.step, request.part(np.array([place])).at(np.array([row])))
            except DataError as error:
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
