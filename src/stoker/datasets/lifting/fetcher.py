"""Fetches the batches of a user's own Dataset: lifted where that pays, and else as it is written.

Lifting is tried on a few rows first, whose steps show what it would save. Each epoch's first lifted
batch is then checked against the user's own code, so it waits until the epoch has had enough rows
to pay for that. Small batches of cheap rows, and short epochs of them, are never lifted.
"""

import math
import random
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data

from stoker.batch import generators
from stoker.datasets.lifting.batches import Lifted, lift
from stoker.datasets.lifting.equality import identical
from stoker.datasets.lifting.images.exact import ExactPlans
from stoker.datasets.lifting.memory_order import ordered_like, orders_of
from stoker.datasets.lifting.readers import Readers
from stoker.datasets.lifting.stacking import with_quick_stacking
from stoker.datasets.lifting.trace import Trace
from stoker.errors import NoFastPath
from stoker.media.item_cache import ItemCache
from stoker.runtime.notices import notice
from stoker.usercode.source import source_of

_FEW_ROWS = 3  # for a trial or a check
_CHECK_MICROSECONDS = 400  # besides its rows, mostly to save and compare the random generators
# The batches to run as written after so many refusals in a row. The first is none, since many
# classes open a file in their first call.
_PAUSES = (0, 8, 64, 512, 2048)


@dataclass(frozen=True)
class Collated:
    """A batch that needs no collating."""

    batch: Any


@dataclass(frozen=True)
class _Check:
    """A check that has passed, which holds for batches whose traces have the same `layouts`.

    `example` is the user's own result if it lies in memory unlike a lifted one, and else None.
    """

    layouts: list[object]
    example: Any


def can_fetch(dataset: Any) -> bool:
    """Whether a map-style dataset is read by a `__getitem__` whose source is at hand."""
    dataset = _without_subsets(dataset, [])[0]
    if getattr(dataset, "__getitems__", None) or isinstance(
        dataset, data.IterableDataset | data.MapDataPipe
    ):
        return False
    return source_of(getattr(type(dataset), "__getitem__", None)) is not None


def _without_subsets(dataset: Any, rows: list[Any]) -> tuple[Any, list[Any]]:
    while type(dataset) is data.Subset:
        rows = [dataset.indices[row] for row in rows]
        dataset = dataset.dataset
    return dataset, rows


class Fetcher:
    """Fetches from one `dataset`, over all of a loader's epochs.

    With `collates`, the loader has the default collate, and a lifted batch comes as `Collated`.
    """

    hooks = types.SimpleNamespace(copy_of=with_quick_stacking)
    is_of_no_use = False

    def __init__(self, dataset: Any, collates: bool, items: ItemCache | None = None) -> None:
        self.dataset = dataset
        self.collates = collates
        self._readers = Readers(items or ItemCache())
        self._batches = 0
        self._trial: Trace | None = None
        self._refusals = 0  # in a row
        self._last_refusal = ""
        self._paused_until: float = 0  # a number of batches
        self._is_warm = False
        self.begin_epoch()

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetcher, (self.dataset, self.collates, self._readers.items)

    def begin_epoch(self) -> None:
        self._rows_in_epoch = 0
        self._check: _Check | None = None
        self._readers.plans = ExactPlans()  # a transform's class may have been patched since

    def warm_up(self) -> None:
        """Load and compile here, once, what each forked worker would in every epoch."""
        if not self._is_warm:
            self._is_warm = True
            self.describe()

    def fetch(self, indices: Sequence[Any]) -> Collated | list[Any]:
        dataset, rows = _without_subsets(self.dataset, list(indices))
        self._batches += 1
        self._rows_in_epoch += len(rows)
        if self._batches > self._paused_until:
            try:
                if self._pays(dataset, rows):
                    batch = self._lift_and_check(dataset, rows)
                    self._refusals = 0
                    return Collated(batch) if self.collates else batch
            except Exception as error:  # the user's code gets further, or raises what they expect
                self._pause(error)
        return [dataset[row] for row in rows]

    def _pause(self, error: Exception) -> None:
        pause = _PAUSES[min(self._refusals, len(_PAUSES) - 1)]
        self._paused_until = max(self._paused_until, self._batches + pause)
        self._refusals += 1
        self._last_refusal = _reason_for(error)

    def _pays(self, dataset: Any, rows: list[Any]) -> bool:
        if self._trial is None or _is_due(self._batches):
            self._trial = self._try(dataset, rows[:_FEW_ROWS])
        trial = self._trial
        check = _CHECK_MICROSECONDS + trial.per_batch + _FEW_ROWS * trial.saved_per_row
        # Twice over, since the epoch may end with this batch.
        pays_for_check = self._rows_in_epoch >= trial.rows_to_save(2 * check)
        return pays_for_check and len(rows) >= trial.least_batch_size

    def _try(self, dataset: Any, rows: list[Any]) -> Trace:
        state = torch.get_rng_state()
        try:
            return self._lift(dataset, rows).trace
        finally:
            torch.set_rng_state(state)

    def _lift(self, dataset: Any, rows: list[Any]) -> Lifted:
        return lift(dataset, rows, self._readers, self.collates)

    def _lift_and_check(self, dataset: Any, rows: list[Any]) -> Any:
        with _draws_undone_on_error():
            lifted = self._lift(dataset, rows)
            layouts = lifted.trace.layouts
            # Only now is the function known to be pure, so that calling it leaves no trace.
            if self._check is None or self._check.layouts != layouts or _is_due(self._batches):
                self._check = None
                self._check = _Check(layouts, self._compare(dataset, rows[:_FEW_ROWS]))
            return self._ordered_like(lifted.batch, self._check.example)

    def _compare(self, dataset: Any, rows: list[Any]) -> Any:
        """Refuse unless lifting gives what the user's code does. Return a `_Check`'s example."""

        def as_written() -> Any:
            samples = [dataset[row] for row in rows]
            return data.default_collate(samples) if self.collates else samples

        ours, our_states = _with_random_states(lambda: self._lift(dataset, rows).batch)
        theirs, their_states = _with_random_states(as_written)
        if not identical((ours, our_states), (theirs, their_states)):
            self._paused_until = math.inf
            notice(
                f"Reading {type(dataset).__name__} in bulk gave other values than its __getitem__ "
                "does, so it runs as it is written."
            )
            raise NoFastPath("a check has found other values than its own")
        if orders_of(ours) == orders_of(theirs):
            return None
        if orders_of(self._ordered_like(ours, theirs)) != orders_of(theirs):
            raise NoFastPath("its samples are views with gaps, and go to a collate_fn")
        return theirs

    def _ordered_like(self, batch: Any, example: Any) -> Any:
        if example is None:
            return batch
        if self.collates:
            return ordered_like(batch, example)
        return [ordered_like(sample, example[0]) for sample in batch]

    def describe(self) -> str:
        """Say how the first row would be fetched. None of the user's code is called."""
        plain = "Its __getitem__ takes the plain path, a row at a time."
        if self._paused_until == math.inf:
            return f"{plain} {self._last_refusal}."
        try:
            trace = self._try(*_without_subsets(self.dataset, [0]))
        except Exception as error:
            return f"{plain} {_reason_for(error)}."
        if trace.least_batch_size == math.inf:
            return f"{plain} The reason: too little of it can be done in bulk."
        text = (
            f"Its __getitem__ is lifted to whole batches of {math.ceil(trace.least_batch_size)} "
            f"rows or more, with these in bulk: {', '.join(sorted(trace.in_bulk))}."
        )
        if self._refusals:
            text += f" The last batches ran as written. {self._last_refusal}."
        return text


def _is_due(batches: int) -> bool:
    """Whether to try and check anew, since things change: early on, and then rarely."""
    return batches in (32, 256) or batches % 4096 == 0


def _reason_for(error: Exception) -> str:
    if isinstance(error, NoFastPath):
        return f"{error.where or 'The reason'}: {error}"
    return f"The reason: {type(error).__name__}: {error}"


@contextmanager
def _draws_undone_on_error() -> Iterator[None]:
    state = torch.get_rng_state()
    try:
        yield
    except BaseException:
        torch.set_rng_state(state)
        raise


def _with_random_states(make: Callable[[], Any]) -> tuple[Any, Any]:
    """Return the result of `make` and the global random states after it, then restore those."""
    with generators.preserve_rng_state():
        return make(), (torch.get_rng_state(), hash(random.getstate()), np.random.get_state())
