"""`on_error="replace"`: finds the bad rows of a batch, and puts others in their places."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.arrays import Ints
from stoker.batch import keys
from stoker.errors import DataError, log
from stoker.loader.jobs import Failure, Job, Recipe
from stoker.steps import plan

_PATIENCE = 60  # replacements that are tried before nine in ten being bad ends it

Spares = Callable[[Any], Ints | None]


@dataclass(frozen=True)
class Mender:
    """`spares` gives rows of the epoch for uniform numbers, or None to draw on the batch itself."""

    spares: Spares
    told: set[Any]

    def rows(
        self, rows: Ints, key: np.uint64, check: Callable[[int, int], Exception | None]
    ) -> Ints | None:
        """`check` takes a place and a row. None if no row is bad by itself."""
        errors = {place: check(place, row) for place, row in enumerate(rows.tolist())}
        bad = {place: error for place, error in errors.items() if error is not None}
        mended, tries, failures = rows.copy(), 0, 0
        for place, first in bad.items():
            error: Exception | None = first
            while error is not None:
                self._log(error, int(mended[place]))
                if tries >= _PATIENCE and failures > 0.9 * tries:
                    path, field, row = (
                        getattr(first, name, None) for name in ("path", "field", "row")
                    )
                    message = f"{failures} of the {tries} rows tried are bad, too many to replace."
                    raise DataError(
                        f"{message} The first: {first.args[0] if first.args else first}",
                        path,
                        field,
                        row,
                    ) from first
                draw = keys.uniform(key, np.array([tries]))
                spare = self.spares(draw)
                mended[place] = rows[int(draw[0] * len(rows))] if spare is None else spare[0]
                error = check(place, int(mended[place]))
                tries, failures = tries + 1, failures + (error is not None)
        return mended if bad else None

    def batch(self, recipe: Recipe, job: Job, failure: Failure) -> Any:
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
        if subject not in self.told:
            self.told.add(subject)
            log.warning("Replacing a bad row. %s", subject)
