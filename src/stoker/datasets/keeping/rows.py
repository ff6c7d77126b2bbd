"""Makes the samples of a user's Dataset through the private copy of its `__getitem__`."""

import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

from torch.utils import data

from stoker.datasets.keeping.ahead import ReadAhead, Scout
from stoker.datasets.keeping.chains import Chains, Shared
from stoker.datasets.keeping.copies import Copies
from stoker.datasets.keeping.deferred import real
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
_ROWS_PER_TIMING = 16
_CONVERTERS = {"tensor", "as_tensor", "FloatTensor", "LongTensor"}


@dataclass
class Experience:
    """What a loader has learnt of its dataset, over all epochs."""

    copies: Copies = field(default_factory=lambda: Copies(Site))
    rows_without_gain: int = 0
    has_differed: bool = False  # whether a check has found a kept value to be wrong

    @property
    def may_gain(self) -> bool:
        return self.rows_without_gain < _TRIAL_ROWS


class Rows:
    """Serves one epoch, or all those of a persistent worker."""

    def __init__(
        self, experience: Experience, items: ItemCache | None, scout: Scout | None = None
    ) -> None:
        self._experience, self._items, self._scout = experience, items, scout
        self._shared: Shared | None = None
        self._shelf: Shelf | None = None
        self._ahead: ReadAhead | None = None
        self._position = 0  # in the epoch
        self._has_missed = True  # whether the last row had to make a call that could be kept
        self._is_check_due = True

    def samples(
        self, dataset: Any, index: list[Any], upcoming: Callable[[], list[list[Any]]] = list
    ) -> list[Any] | None:
        """Return the samples, or None if nothing is gained. `upcoming` gives the next batches."""
        experience, start = self._experience, self._position
        self._position += len(index)
        if experience.rows_without_gain >= _TRIAL_ROWS:
            if start and start // _ROWS_PER_RETRY == self._position // _ROWS_PER_RETRY:
                return None
            experience.rows_without_gain -= 1
        if sys.gettrace() is not None:  # a debugger would see the copy's variables
            return None
        if type(dataset) is data.Subset and not is_as_shipped(data.Subset):
            return None
        shared, samples = self._begin_batch(), []

        def rows_from(number: int) -> list[Any]:
            return [*index[number:], *chain.from_iterable(upcoming())]

        for number, row in enumerate(index):
            if experience.rows_without_gain >= _TRIAL_ROWS:
                samples.append(dataset[row])
                continue
            if self._ahead is not None and self._has_missed:
                self._ahead.plan(start + number, partial(rows_from, number))
            samples.append(self._sample(shared, dataset, row, start + number))
        return samples

    def _begin_batch(self) -> Shared:
        kept = self._items.items("rows") if self._items else None
        if self._shelf is not None and kept is not None and kept.passes != self._shelf.passes:
            self._shared = None  # a persistent worker has begun another epoch
        if self._shared is None:
            self._shared = Shared(KnownFunctions(), TokenizerKeys())
            self._shelf, self._is_check_due = kept and Shelf(kept), True
            if self._scout is not None:
                self._ahead = ReadAhead(self._scout, self._shared.functions, self._shelf)
                self._shared.read_ahead = self._ahead.take
        self._shared.tokenizers.begin_batch()
        return self._shared

    def _sample(self, shared: Shared, dataset: Any, index: Any, position: int) -> Any:
        experience, shelf = self._experience, self._shelf
        ledger = Ledger(None if experience.has_differed else shelf, self._is_check_due)
        chains = Chains(shared, ledger, self._has_missed)
        row = Row(experience.copies, shared.functions, chains)
        row.is_timed = position % _ROWS_PER_TIMING == 1
        try:
            sample = run(row, type(dataset).__getitem__, dataset, index)
        finally:
            ledger.given.clear()  # which refers to values, as they do to the ledger
        is_served = chains.finish()
        has_gained = chains.skipped or chains.records or ledger.has_kept or row.stand_ins
        experience.rows_without_gain = 0 if has_gained else experience.rows_without_gain + 1
        self._has_missed = bool(chains.log)
        if self._ahead is not None and chains.log and not experience.has_differed:
            self._ahead.learn(index, chains)
        if chains.made or chains.skipped or chains.log:
            self._is_check_due = False
            if shelf is not None and self._items is not None:
                shelf.end_row(is_served, self._items.length)
                if shelf.has_differed and not experience.has_differed:
                    experience.has_differed = True
                    notice(
                        f"A call in {type(dataset).__name__} no longer gives what it gave before, "
                        "so results are not kept any more."
                    )
        return sample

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
        chains = Chains(shared, Ledger(None), expects_misses=False)
        return run(Row(self._experience.copies, shared.functions, chains), collate_fn, samples)
