"""Fetches the batches of a user's own Dataset: lifted where that pays, and else as it is written.

Lifting is tried on a few rows first, whose steps show what it would save. Each epoch's first lifted
batch is checked against the user's own code, so it waits until the epoch has had enough rows to pay
for that. Small batches of cheap rows, and short epochs of them, are never lifted.
"""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils import data

from stoker.datasets import guards
from stoker.datasets.fetcher import Fetcher, FetchOptions
from stoker.datasets.lifting.batches import Lifted, lift
from stoker.datasets.lifting.checks import FEW_ROWS, Check, run_check
from stoker.datasets.lifting.history import History, reason_for
from stoker.datasets.lifting.readers import Readers
from stoker.datasets.lifting.stacking import with_quick_stacking
from stoker.datasets.lifting.trace import Trace
from stoker.datasets.plain import PlainFetcher
from stoker.order.jobs import Job
from stoker.usercode.source import source_of

_CHECK_MICROSECONDS = 400  # besides its rows, mostly to save and compare the random generators
_CHEAP_ROWS = 512  # of arrays in memory, which take about ten times as long as a trial
_ROWS_AHEAD = 64
_ARRAYS = {np.ndarray, torch.Tensor}


def fetcher_for(
    dataset: Any, options: FetchOptions, obstacle: str, previous: Fetcher | None
) -> PlainFetcher:
    """Return a `LiftingFetcher` if one could be of use. `previous` is the last epoch's fetcher."""
    inner = _without_subsets(dataset, [])[0]
    # Threads share the global generators, and a lifted batch takes all of its draws at once.
    if options.threads or getattr(inner, "__getitems__", None):
        return PlainFetcher(dataset, options, obstacle)
    if type(previous) is LiftingFetcher and previous.dataset is dataset:
        return LiftingFetcher(dataset, options, obstacle, previous.history)
    if _has_source(inner):
        return LiftingFetcher(dataset, options, obstacle, History())
    return PlainFetcher(dataset, options, obstacle)


class LiftingFetcher(PlainFetcher):
    """Serves one epoch. What it learns goes into `history`, which the next epoch takes over."""

    def __init__(
        self, dataset: Any, options: FetchOptions, obstacle: str, history: History
    ) -> None:
        super().__init__(dataset, options, obstacle)
        self.history = history
        self._collates = options.users_collate is None
        if not self._collates:
            self.collate_fn = with_quick_stacking(self.collate_fn)
        self._readers = Readers(options.items, history.hdf5, history.saved)
        self._rows = 0  # in this epoch
        self._check: Check | None = None
        self._coming: deque[Job] = deque()
        if options.processes and not history.is_warm:
            self._warm_up()
        if history.may_open_images:
            self.traits = self.traits._replace(keeps_items=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """Open files and a rewritten function cannot be pickled, so a copy starts afresh."""
        options = self.options._replace(processes=False)  # it is in one, and starts none
        return fetcher_for, (self.dataset, options, self.obstacle, None)

    def _warm_up(self) -> None:
        """Load and compile here, once, what each forked worker would in every epoch."""
        self.history.is_warm, self.history.may_open_images = True, False
        with suppress(Exception):
            self.history.may_open_images = self._try([0] * FEW_ROWS).opens_images

    def preview(self, jobs: Iterator[Job]) -> Iterator[Job]:
        # The first job is taken by itself, so that `next(iter(loader))` pays for no more.
        if (first := next(jobs, None)) is None:
            return
        yield first
        coming, depth = self._coming, max(2, math.ceil(_ROWS_AHEAD / len(first.index)))
        coming.extend(islice(jobs, depth))
        while coming:
            coming.extend(islice(jobs, 1))
            yield coming.popleft()

    @property
    def upcoming(self) -> list[list[Any]]:
        """The indices of the batches after this one, if they are known and this is not the first.

        The loop may still stop, or change the batch size.
        """
        return [job.index for job in self._coming]

    def fetch(self, index: Any) -> Any:
        index = list(index)
        self._rows += len(index)
        if not self.history.begin_batch(len(index)) or (lifted := self._attempt(index)) is None:
            return super().fetch(index)
        return lifted.batch if self._collates else self.collate_fn(lifted.batch)

    def _attempt(self, index: list[Any]) -> Lifted | None:
        """Return the batch if lifting pays and succeeds, and else leave no mark."""
        try:
            return self._lift_and_check(index) if self._pays(index) else None
        except Exception as error:  # the user's own code gets further, or raises what they expect
            self.history.note_refusal(error)
            return None

    def _pays(self, index: list[Any]) -> bool:
        history = self.history
        if history.trial is None or history.is_review_due:
            if history.rows < _CHEAP_ROWS and _holds_only_arrays(self.dataset):
                return False
            history.trial = self._try(index[:FEW_ROWS])
            history.may_open_images = history.trial.opens_images
        trial = history.trial
        check = _CHECK_MICROSECONDS + trial.per_batch + FEW_ROWS * trial.saved_per_row
        # The epoch may end with this batch, so its rows so far must be worth two checks.
        return len(index) >= trial.least_batch_size and self._rows >= trial.rows_to_save(2 * check)

    def _try(self, index: list[Any]) -> Trace:
        state = torch.get_rng_state()
        try:
            return self._lift(index).trace
        finally:
            torch.set_rng_state(state)

    def _lift(self, index: list[Any]) -> Lifted:
        if type(self.dataset) is data.Subset:
            guards.check_code(data.Subset)
        return lift(*_without_subsets(self.dataset, index), self._readers, self._collates)

    def _lift_and_check(self, index: list[Any]) -> Lifted:
        state = torch.get_rng_state()
        try:
            lifted = self._lift(index)
            # Only now is the function known to be pure, so that calling it leaves no mark.
            check = self._check_for(index, lifted.trace.layouts)
            lifted = Lifted(check.in_users_order(lifted.batch), lifted.trace)
        except Exception:
            torch.set_rng_state(state)
            raise
        self.history.refusals = 0
        return lifted

    def _check_for(self, index: list[Any], layouts: list[object]) -> Check:
        if self._check is None or self._check.layouts != layouts or self.history.is_review_due:
            dataset, rows = _without_subsets(self.dataset, index[:FEW_ROWS])
            self._check = run_check(dataset, rows, self._readers, self._collates, layouts)
        return self._check

    def describe(self) -> str:
        """Say how the first row would be fetched. None of the user's code is called."""
        plain = "Its __getitem__ takes the plain path, a row at a time."
        if self.history.has_given_up:
            return f"{plain} {self.history.last_refusal}."
        try:
            trace = self._try([0] * FEW_ROWS)  # the dataset may have no length, or only one row
        except Exception as error:
            return f"{plain} {reason_for(error)}."
        if trace.least_batch_size == math.inf:
            return f"{plain} The reason: too little of it can be done in bulk."
        least, in_bulk = math.ceil(trace.least_batch_size), ", ".join(sorted(trace.in_bulk))
        sizes = f" of {least} rows or more" if least > 1 else ""
        text = f"Its __getitem__ is lifted to whole batches{sizes}, with these in bulk: {in_bulk}."
        if self.history.refusals:
            text += f" The last batches ran as written. {self.history.last_refusal}."
        return text


def _without_subsets(dataset: Any, rows: list[Any]) -> tuple[Any, list[Any]]:
    while type(dataset) is data.Subset:
        rows = [dataset.indices[row] for row in rows]
        dataset = dataset.dataset
    return dataset, rows


def _has_source(dataset: object) -> bool:
    """Whether PyTorch would read a dataset by a `__getitem__` whose source is at hand."""
    if isinstance(dataset, data.IterableDataset | data.MapDataPipe):
        return False
    return source_of(getattr(type(dataset), "__getitem__", None)) is not None


def _holds_only_arrays(dataset: Any) -> bool:
    """Whether its attributes are arrays and numbers, which suggests that its rows are cheap."""
    attributes = getattr(_without_subsets(dataset, [])[0], "__dict__", {})
    kinds = set(map(type, attributes.values())) - {type(None), bool, int, float}
    return bool(kinds) and kinds <= _ARRAYS
