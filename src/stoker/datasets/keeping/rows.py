"""Makes the samples of a user's Dataset through the private copy of its `__getitem__`."""

import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

from torch.utils import data

from stoker.datasets.keeping import report
from stoker.datasets.keeping.ahead import ReadAhead, Scout
from stoker.datasets.keeping.chains import Chains, Shared
from stoker.datasets.keeping.copies import Copies
from stoker.datasets.keeping.draws import generators_state
from stoker.datasets.keeping.known import KnownFunctions
from stoker.datasets.keeping.shelf import Shelf
from stoker.datasets.keeping.sites import Row, Site, run, unwrapped
from stoker.datasets.keeping.tokenizers import TokenizerKeys
from stoker.datasets.keeping.values import Ledger
from stoker.media.item_cache import ItemCache
from stoker.runtime.notices import notice
from stoker.usercode.bytecode import names_in
from stoker.usercode.shipped import is_as_shipped

_TRIAL_ROWS = 16  # without a gain, after which rows run as they are written
_ROWS_PER_RETRY = 4096
_CONVERTERS = {"tensor", "as_tensor", "FloatTensor", "LongTensor"}


@dataclass
class Experience:
    """What a loader has learnt of its dataset, over all epochs."""

    copies: Copies = field(default_factory=lambda: Copies(Site))
    rows_without_gain: int = 0
    has_differed: bool = False  # whether a check has found a kept value to be wrong
    items: ItemCache | None = None  # the last epoch's

    def lines(self, dataset: Any) -> list[report.Line]:
        """Return how the last epoch's rows have gone, here or in a worker."""
        lines = report.lines_of(self.copies)
        if not lines and self.items and (kept := self.items.items("rows")):
            return list(Shelf(kept, self.items.length).note(type(dataset).__qualname__) or ())
        return lines

    @property
    def may_gain(self) -> bool:
        return self.rows_without_gain < _TRIAL_ROWS


class Rows:
    """Serves one epoch, or all those of a persistent worker."""

    def __init__(
        self, experience: Experience, items: ItemCache | None, scout: Scout | None = None
    ) -> None:
        self._experience, self._items, self._scout = experience, items, scout
        experience.items = items or experience.items
        self._shared: Shared | None = None
        self._shelf: Shelf | None = None
        self._ahead: ReadAhead | None = None
        self._position = 0  # in the epoch
        self._has_missed = True  # whether the last row had to make a call that could be kept
        self._has_drawn = True  # whether the last batch that had such a row drew random numbers
        self._is_check_due = True

    def samples(
        self, dataset: Any, index: list[Any], upcoming: Callable[[], list[list[Any]]] = list
    ) -> list[Any] | None:
        """Return the samples, or None if nothing is gained. `upcoming` gives the next batches."""
        experience, start = self._experience, self._position
        self._position += len(index)
        if not start:
            experience.copies.forget_times()
        if experience.rows_without_gain >= _TRIAL_ROWS:
            if start and start // _ROWS_PER_RETRY == self._position // _ROWS_PER_RETRY:
                return None
            experience.rows_without_gain -= 1
        if sys.gettrace() is not None:  # a debugger would see the copy's variables
            return None
        if type(dataset) is data.Subset and not is_as_shipped(data.Subset):
            return None
        shared, samples = self._begin_batch(), []
        draws = generators_state() if self._has_missed else None

        def rows_from(number: int) -> list[Any]:
            return [*index[number:], *chain.from_iterable(upcoming())]

        for number, row in enumerate(index):
            if experience.rows_without_gain >= _TRIAL_ROWS:
                samples.append(dataset[row])
                continue
            if self._ahead is not None and self._has_missed:
                self._ahead.plan(start + number, partial(rows_from, number))
            samples.append(self._sample(shared, dataset, row, start + number))
        if draws is not None:
            self._has_drawn = generators_state() != draws
        if self._shelf is not None:
            self._shelf.estimate()
        return samples

    def _begin_batch(self) -> Shared:
        items, shelf = self._items, self._shelf
        kept = items and items.items("rows")
        # A persistent worker learns from the cache that another epoch has begun.
        if self._shared is None or (shelf and kept and kept.passes != shelf.passes):
            self._shared, self._is_check_due = Shared(KnownFunctions(), TokenizerKeys()), True
            self._shelf = Shelf(kept, items.length) if items and kept else None
            if self._scout is not None:
                self._ahead = ReadAhead(self._scout, self._shared.functions, self._shelf)
                self._shared.take_ready = self._ahead.take
        self._shared.tokenizers.begin_batch()
        return self._shared

    def _sample(self, shared: Shared, dataset: Any, index: Any, position: int) -> Any:
        experience, shelf, ahead = self._experience, self._shelf, self._ahead
        ledger = Ledger(None if experience.has_differed else shelf, self._is_check_due)
        may_draw = self._has_missed and self._has_drawn
        chains = Chains(shared, ledger, generators_state if may_draw else None)
        chains.log = [] if ahead and ahead.wants_log else None
        row = Row(experience.copies, shared.functions, chains)
        row.is_timed = position >= 4 and position.bit_count() == 1  # only for `explain()`
        try:
            sample = run(row, type(dataset).__getitem__, dataset, index)
        finally:
            ledger.given.clear()  # which refers to values, as they do to the ledger
        is_served = chains.finish()
        if row.is_timed and shelf is not None and data.get_worker_info() is not None:
            shelf.leave_note(type(dataset).__qualname__, report.lines_of(experience.copies))
        has_gained = chains.has_found or ledger.has_kept or ledger.used or row.stand_ins
        experience.rows_without_gain = 0 if has_gained else experience.rows_without_gain + 1
        if chains.has_missed and ahead is not None:
            ahead.learn(index, chains)
        if chains.has_missed or chains.has_found:
            self._has_missed, self._is_check_due = chains.has_missed, False
            if shelf is not None:
                shelf.end_row(is_served)
        if shelf is not None and shelf.has_differed and not experience.has_differed:
            experience.has_differed = True
            notice(
                f"A call in {type(dataset).__name__} no longer gives what it gave before, so "
                "results are not kept any more."
            )
        return sample

    def end_epoch(self) -> None:
        """Let go of what has been read ahead."""
        self._shared = self._ahead = None

    def collate_with(self, collate_fn: Callable[..., Any]) -> Callable[..., Any]:
        """Return a copy of a `collate_fn` that makes tensors of lists, and any other as it is."""
        inner = unwrapped(collate_fn)[0]
        if type(inner) is not types.FunctionType or _CONVERTERS.isdisjoint(
            names_in(inner.__code__)
        ):
            return collate_fn
        return partial(self._collate, collate_fn)

    def _collate(self, collate_fn: Callable[..., Any], samples: Any) -> Any:
        if sys.gettrace() is not None:
            return collate_fn(samples)
        shared = self._shared or Shared(KnownFunctions(), TokenizerKeys())
        chains = Chains(shared, Ledger(None))
        return run(Row(self._experience.copies, shared.functions, chains), collate_fn, samples)
