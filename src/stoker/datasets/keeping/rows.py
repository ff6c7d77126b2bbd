"""Makes the samples of a user's Dataset through the private copy of its `__getitem__`.

It decides how much of that is worth doing, by counts and sizes and never by the clock.
"""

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
from stoker.datasets.keeping.callables import unwrapped
from stoker.datasets.keeping.chains import Chains, Shared
from stoker.datasets.keeping.copies import Copies
from stoker.datasets.keeping.idioms import CONVERTERS
from stoker.datasets.keeping.known import KnownFunctions
from stoker.datasets.keeping.lineages import Lineage
from stoker.datasets.keeping.shelf import Shelf
from stoker.datasets.keeping.sites import Row, Site, run
from stoker.datasets.keeping.tokenizers import TokenizerKeys
from stoker.datasets.keeping.values import Ledger
from stoker.media.item_cache import ItemCache
from stoker.runtime.notices import notice
from stoker.usercode.bytecode import names_in

Upcoming = Callable[[], list[list[Any]]]  # gives the indices of the next batches

_ROWS_WITHOUT_GAIN = 16  # after which rows run as they are written
_PRICE_OF_ROW = 20  # microseconds
_ROWS_PER_RETRY = 4096
_TRIALS, _ROWS_PER_TRIAL = 3, 128  # in a row at the start of a pass, and then one in so many
# Keeping can double the time of the pass that does it, by its records and by fresh memory. So that
# inference does not pay that, a first pass keeps only a little data, and only in large pieces.
_FIRST_PASS_BYTES, _FIRST_PASS_BYTES_PER_STEP = 64 * 10**6, 256 << 10
_LEAST_BYTES_PER_STEP = 256 << 10  # to read ahead. Handing over a smaller read costs what it saves.
_ROWS_WITHOUT_HIT = 32  # after which a cache that takes nothing more is taken to have nothing


@dataclass
class Experience:
    """What a loader has learnt of its dataset, over all epochs."""

    copies: Copies = field(default_factory=lambda: Copies(Site))
    lineages: Lineage = field(default_factory=Lineage)
    rows_without_gain: int = 0
    may_read: bool = True  # whether it may read anything that can be kept
    has_differed: bool = False  # whether a check has found a kept value to be wrong
    items: ItemCache | None = None  # the last epoch's
    has_read: bool = False  # whether a row has called a reader, which a later pass may keep
    _rows_skipped: int = 0

    @property
    def has_given_up(self) -> bool:
        return self.rows_without_gain >= _ROWS_WITHOUT_GAIN

    def retry(self) -> None:
        """Give the copy one more row."""
        self._rows_skipped = 0
        self.rows_without_gain = min(self.rows_without_gain, _ROWS_WITHOUT_GAIN - 1)

    def begin_batch(self, rows: int) -> bool:
        """Return whether the batch has anything to gain, if only by counting towards a pass."""
        self._rows_skipped += rows * self.has_given_up
        if self._rows_skipped >= _ROWS_PER_RETRY:
            self.retry()
        return self.has_read or not self.has_given_up

    def lines(self, dataset: Any) -> list[report.Line]:
        """Return how the last epoch's rows have gone, here or in a worker."""
        lines = report.lines_of(self.copies)
        if not lines and self.may_read and self.items and self.items.used:
            shelf = Shelf.of(self.items)
            return list((shelf and shelf.note(type(dataset).__qualname__)) or ())
        return lines


class Rows:
    """Serves one epoch, or all those of a persistent worker."""

    def __init__(self, experience: Experience, items: ItemCache | None, scout: Scout) -> None:
        self._experience, self._items, self._scout = experience, items, scout
        experience.items = items or experience.items
        self._pass: _Pass | None = None

    def samples(
        self, dataset: Any, index: list[Any], upcoming: Upcoming | None
    ) -> list[Any] | None:
        """Return the samples, or None if the copy may not run. `upcoming` is for reading ahead."""
        if not self._experience.begin_batch(len(index)):
            return None
        if sys.gettrace() is not None:  # a debugger would see the copy's variables
            return None
        if self._pass is None or self._pass.is_over:
            self._pass = _Pass(self._experience, self._items, self._scout)
        return self._pass.samples(dataset, index, upcoming)

    def end_epoch(self) -> None:
        """Let go of what has been read ahead."""
        self._pass = None

    def collate_with(self, collate_fn: Callable[..., Any]) -> Callable[..., Any]:
        """Return a copy of a `collate_fn` that makes tensors of lists, and any other as it is."""
        if type(collate_fn) is partial:
            is_same = (inner := self.collate_with(collate_fn.func)) is collate_fn.func
            return (
                collate_fn if is_same else partial(inner, *collate_fn.args, **collate_fn.keywords)
            )
        inner = unwrapped(collate_fn)[0]
        if type(inner) is types.FunctionType and CONVERTERS & set(names_in(inner.__code__)):
            shared = Shared(KnownFunctions(), TokenizerKeys(), Lineage())
            return partial(_collate, self._experience.copies, shared, collate_fn)
        return collate_fn


def _collate(copies: Copies, shared: Shared, collate_fn: Any, /, *args: Any, **options: Any) -> Any:
    if sys.gettrace() is not None:
        return collate_fn(*args, **options)
    chains = Chains(shared, Ledger())
    chains.is_on = False  # a batch never comes again
    return run(Row(copies, shared.functions, chains), collate_fn, args, options)


class _Pass:
    """One pass over the data. Its first row that reads is checked against what has been kept."""

    def __init__(self, experience: Experience, items: ItemCache | None, scout: Scout):
        self._experience = experience
        self._shared = Shared(KnownFunctions(), TokenizerKeys(), experience.lineages)
        if experience.may_read and not experience.has_differed:
            self._shared.open_shelf = partial(Shelf.of, items)
        self._scout = scout
        self._ahead: ReadAhead | None = None
        self._position = self._rows_read = self._rows_without_hit = 0
        self._trials_due = _TRIALS
        self._has_chains = True  # whether its rows try to keep or find anything
        self._has_missed = True  # whether the last row that read has not found all on the shelf
        experience.copies.forget_times()
        experience.retry()

    @property
    def _shelf(self) -> Shelf | None:
        return self._shared.shelf

    @property
    def is_over(self) -> bool:
        """A persistent worker learns from the cache that another pass has begun."""
        return self._shelf is not None and self._shelf.is_outdated

    def samples(self, dataset: Any, index: list[Any], upcoming: Upcoming | None) -> list[Any]:
        experience, start, samples = self._experience, self._position, []
        self._position += len(index)
        self._shared.tokenizers.begin_batch()

        if upcoming is not None and self._ahead is None and self._has_missed and self._rows_read:
            self._ahead = ReadAhead(self._scout, self._shared.functions, self._shelf)
            self._shared.take_ready, self._trials_due = self._ahead.take, 2
            experience.rows_without_gain = 0
        for number, row in enumerate(index):
            if experience.has_given_up:
                samples += [dataset[row] for row in index[number:]]
                break
            samples.append(self._sample(dataset, row, start + number))
        if upcoming and self._ahead and self._ahead.is_of_use and self._has_missed:
            # Only now, so that the threads work during the step, and not against this one.
            self._ahead.plan(self._position, [*chain.from_iterable(upcoming()[:2])])
        if self._shelf is not None:
            self._shelf.end_batch(len(index))
        return samples

    def _sample(self, dataset: Any, index: Any, position: int) -> Any:
        experience = self._experience
        is_trial = self._trials_due > 0 or self._rows_read % _ROWS_PER_TRIAL == 0
        chains = Chains(self._shared, Ledger(is_check=not self._rows_read), is_trial)
        self._shared.tokenizers.is_on = not experience.copies.sees_backend
        chains.is_on = self._has_chains or (is_trial and self._ahead is not None)
        row = Row(experience.copies, self._shared.functions, chains)
        row.is_timed = position >= 4 and position.bit_count() == 1  # only for `explain()`
        try:
            sample = run(row, type(dataset).__getitem__, (dataset, index), {})
        finally:
            chains.ledger.end_row()
        if (
            row.is_timed
            and (shelf := self._shelf) is not None
            and data.get_worker_info() is not None
        ):
            shelf.leave_note(type(dataset).__qualname__, report.lines_of(experience.copies))
        journal, ledger = chains.journal, chains.ledger
        has_gained = journal.has_found or journal.has_ready or ledger.has_kept or ledger.used
        if chains.has_missed or has_gained:
            self._review(dataset, index, chains, is_trial)
        experience.has_read |= chains.has_read
        experience.rows_without_gain += 1
        if has_gained or row.saved > _PRICE_OF_ROW:
            experience.rows_without_gain = 0
        return sample

    def _review(self, dataset: Any, index: Any, chains: Chains, is_trial: bool) -> None:
        """Record a row that has read, and decide how to go on."""
        shelf, journal = self._shelf, chains.journal
        is_served = journal.finish()
        self._rows_read += 1
        self._trials_due = max(self._trials_due - is_trial, chains.wants_trial)
        self._has_missed = chains.has_missed or journal.has_ready
        self._rows_without_hit = 0 if journal.has_found else self._rows_without_hit + 1
        if shelf is not None:
            shelf.end_row(is_served)
        if chains.log and self._rows_read > 1:  # by when it shows which arguments vary
            self._learn(index, chains)
        if journal.has_found:
            self._has_chains = True
        elif not (shelf and shelf.is_open) and self._rows_read > _TRIALS:
            is_empty = shelf is None or shelf.is_first_pass
            self._has_chains = self._rows_without_hit < (_TRIALS if is_empty else _ROWS_WITHOUT_HIT)
        if shelf is not None and shelf.has_differed:
            self._experience.has_differed, self._has_chains = True, False
            self._shared.shelf = self._shared.take_ready = self._ahead = None
            notice(
                f"A call in {type(dataset).__name__} no longer gives what it gave before, so "
                "results are not kept any more."
            )

    def _learn(self, index: Any, chains: Chains) -> None:
        size = sum(each.size for each in chains.log) / len(chains.log)
        if (shelf := self._shelf) is not None and shelf.is_first_pass:
            if size < _FIRST_PASS_BYTES_PER_STEP or shelf.expected_bytes > _FIRST_PASS_BYTES:
                shelf.close()
        if self._ahead is not None and size >= _LEAST_BYTES_PER_STEP:
            self._ahead.learn(index, chains)
