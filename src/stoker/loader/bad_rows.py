"""Implements `on_error="replace"`: finds the bad rows of a batch and reads others instead."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from stoker.arrays import Ints
from stoker.batch import generators, keys
from stoker.datasets.fetcher import Failure, Fetcher
from stoker.errors import DataError, Outage
from stoker.order.jobs import IndexJob, Job, RowJob
from stoker.runtime.notices import Notices, log
from stoker.storage.remote.urls import is_web

_MIN_TRIES = 60  # after so many replacements for a batch, it gives up if over 90% were bad too

FindError = Callable[[int, int], Exception | None]  # of reading a row in a slot of the batch


@dataclass(frozen=True)
class BadRowReplacer:
    """Replaces the rows that cannot be read with random others, and logs each error once.

    `pick_replacements` maps numbers in [0, 1) to rows of the epoch. If it returns None,
    replacements come from the batch itself.
    """

    pick_replacements: Callable[[Any], Ints | None]
    notices: Notices

    def fetch_again(self, fetcher: Fetcher, job: Job, failure: Failure) -> Any:
        """Return a failed job's batch with its bad rows replaced, or the failure if it has none."""
        if job.key is None or not isinstance(failure.error, fetcher.traits.replaceable_error):
            return failure
        if _is_outage(failure.error):
            return failure
        rows = job.rows if isinstance(job, RowJob) else np.atleast_1d(job.index)
        # The batches after this one must get the draws that they would have without a bad row.
        with generators.preserve_rng_state(int(job.key)):
            replaced = self._replace(rows, job.key, partial(_find_error, fetcher, job))
            return failure if replaced is None else fetcher.finish(_with_rows(job, replaced), None)

    def _replace(self, rows: Ints, key: np.uint64, find_error: FindError) -> Ints | None:
        """Return the rows with each bad one replaced, or None if no row fails by itself."""
        errors = [find_error(slot, row) for slot, row in enumerate(rows.tolist())]
        bad = {slot: error for slot, error in enumerate(errors) if error is not None}
        del errors  # any that stayed in this frame would form a cycle, and keep the loader's memory
        if not bad:
            return None
        replaced = rows.copy()
        tries = failures = 0
        for slot in list(bad):
            first = bad.pop(slot)
            error: Exception | None = first
            while error is not None:
                self._log(error, int(replaced[slot]))
                if tries >= _MIN_TRIES and failures > 0.9 * tries:
                    raise _too_many(failures, tries, first) from first
                draw = keys.uniform(key, np.array([tries]))
                picked = self.pick_replacements(draw)
                replaced[slot] = rows[int(draw[0] * len(rows))] if picked is None else picked[0]
                error = find_error(slot, int(replaced[slot]))
                tries += 1
                if error is not None:
                    failures += 1
            del first
        return replaced

    def _log(self, error: Exception, row: int) -> None:
        known = isinstance(error, DataError) and error.path is not None
        subject = str(error) if known else f"index {row}: {type(error).__name__}: {error}"
        if self.notices.is_new(subject):
            log.warning("Replacing a bad row. %s", subject)


def _find_error(fetcher: Fetcher, job: Job, slot: int, row: int) -> Exception | None:
    try:
        fetcher.check_row(job, slot, row)
    except fetcher.traits.replaceable_error as error:
        if _is_outage(error):
            raise
        return error
    return None


def _is_outage(error: BaseException | None) -> bool:
    """The rows of a bucket that is away are not bad. A web host may be one of many dead links."""
    while error is not None and not isinstance(error, Outage):
        error = error.__cause__
    return error is not None and not is_web(error.path or "")


def _with_rows(job: Job, rows: Ints) -> Job:
    if isinstance(job, RowJob):
        return replace(job, rows=rows)
    return IndexJob(rows.tolist() if np.ndim(job.index) else rows.item(), job.key)


def _too_many(failures: int, tries: int, first: Exception) -> DataError:
    return DataError(
        f"{failures} of the {tries} rows tried are bad, too many to replace. "
        f"The first: {first.args[0] if first.args else first}",
        path=getattr(first, "path", None),
        field=getattr(first, "field", None),
        row=getattr(first, "row", None),
    )
