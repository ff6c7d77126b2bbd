"""Fetches the batches of a user's own Dataset in the quickest way that gives the same values.

It tries to lift `__getitem__` (run it once for the whole batch), then a copy of it with hooks, and
otherwise calls it as it is written.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data

from stoker.arrays import ints
from stoker.batch import generators
from stoker.batch.collation import collate
from stoker.datasets.lifting import varying
from stoker.datasets.lifting.equality import identical, is_due, with_end_state
from stoker.datasets.lifting.exact_transforms import ExactPlans
from stoker.datasets.lifting.hooks import Hooks
from stoker.datasets.lifting.interpreter import Lifter
from stoker.datasets.lifting.memory_order import ordered_like, orders_of
from stoker.datasets.lifting.semantics import Readers
from stoker.datasets.lifting.varying import Stack, Varying
from stoker.errors import NoFastPath
from stoker.media.image.pixel_cache import PixelCache
from stoker.runtime.notices import notice
from stoker.usercode.source import source_of

_CHECKED_ROWS = 3
_PATIENCE = 2  # lifting is given up after this many refused batches in a row
_IMAGE_BYTES = 1 << 20  # a guess per image, which only bounds the pixel cache's address space
_QUICK = 5e-5  # seconds per row, below which the time to collate is measured as well
_COLLATED_COPIES = 16
_IMMUTABLE = (type(None), bool, int, float, str, bytes, np.generic)


@dataclass(frozen=True)
class Collated:
    """A batch that needs no collating."""

    batch: Any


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
        dataset, rows = dataset.dataset, [dataset.indices[row] for row in rows]
    return dataset, rows


class Fetcher:
    """Fetches from one `dataset`, over all of a loader's epochs.

    With `collates`, the loader has the default collate, and a lifted batch comes as `Collated`.
    """

    def __init__(self, dataset: Any, collates: bool) -> None:
        self.dataset, self.collates = dataset, collates
        length = len(dataset) if hasattr(dataset, "__len__") else 1 << 20
        self._readers = Readers(PixelCache(length, _IMAGE_BYTES))  # before any worker is forked
        self.hooks = Hooks(self._readers)
        self._obstacle = ""  # what a check has found that rules lifting out for good
        self._example: Any = None  # the user's own result, if it lies in memory unlike a lifted one
        self._is_warm = False
        self.begin_epoch()

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetcher, (self.dataset, self.collates)

    def begin_epoch(self) -> None:
        self._batches = self._lifted = 0
        self._misses = 0.0
        self._row_seconds = 0.0  # what the user's own function took per row at the last check
        self._readers.plans = ExactPlans()  # a transform's class may have been patched since
        self.hooks.begin_epoch()

    @property
    def is_of_no_use(self) -> bool:
        """Whether the last epoch has run in this process, and gained nothing."""
        return self._batches > _PATIENCE and not self._lifted and not self.hooks.used

    def warm_up(self) -> None:
        """Load and compile here, once, what each forked worker would in every epoch."""
        if not self._is_warm:
            self._is_warm = True
            self.describe()
            self.hooks.copy_of(type(_without_subsets(self.dataset, [])[0]).__getitem__)

    def fetch(self, indices: Sequence[Any]) -> Collated | list[Any]:
        dataset, rows = _without_subsets(self.dataset, list(indices))
        self._batches += 1
        if not self._obstacle and (self._misses < _PATIENCE or _is_retry(self._batches)):
            state = torch.get_rng_state()
            try:
                return self._lift_and_check(dataset, rows, state)
            except Exception:  # the user's own code gets further, or raises what the user expects
                self._misses += 1
                torch.set_rng_state(state)
        # Hooks cost a little time, so until one has been of use they are only tried now and then.
        if self.hooks.used or self._batches <= _PATIENCE or _is_retry(self._batches):
            get = self.hooks.copy_of(type(dataset).__getitem__)
            return [get(dataset, row) for row in rows]
        return [dataset[row] for row in rows]

    def _lift_and_check(
        self, dataset: Any, rows: list[Any], state: torch.Tensor
    ) -> Collated | list[Any]:
        start, kept = time.perf_counter(), self._readers.kept_bytes
        batch = self._lift(dataset, rows)[0]
        seconds = time.perf_counter() - start
        if is_due(self._lifted):
            # Only now is the function known to be pure, so that calling it leaves no trace.
            with generators.preserve_rng_state():
                torch.set_rng_state(state)
                self._check(dataset, rows[:_CHECKED_ROWS])
        batch = self._in_users_order(batch)
        self._lifted += 1
        allowed = self._row_seconds * len(rows) * self._readers.slack_since(kept)
        is_slower = seconds > allowed and self._lifted > 1  # the first batch loads kernels
        # One slow batch may be the machine's doing, so it counts for less than a refusal.
        self._misses = self._misses + 0.25 if is_slower else 0
        return Collated(batch) if self.collates else batch

    def _in_users_order(self, batch: Any) -> Any:
        if self._example is None:
            return batch
        if self.collates:
            return ordered_like(batch, self._example)
        return [ordered_like(sample, self._example[0]) for sample in batch]

    def _lift(self, dataset: Any, rows: list[Any]) -> tuple[Any, set[str]]:
        """Return the batch or its samples, and the names of what was done in bulk.

        After an error, the caller only has to restore torch's random generator.
        """
        kinds = set(map(type, rows))
        if kinds != {int} and kinds != {np.int64}:
            raise NoFastPath("its indices are not ints")
        lifter = Lifter(len(rows), self._readers)
        steps = lifter.semantics
        try:
            index = Stack(ints(rows), "int" if kinds == {int} else "numpy")
            sample = lifter.follow(type(dataset).__getitem__, [dataset, index], {})
            if not steps.gains:
                raise NoFastPath("nothing in it can be done in bulk")
            batch = (
                varying.collated(sample, len(rows), [])
                if self.collates
                else _samples(sample, len(rows))
            )
            steps.images.finish()
        finally:
            steps.close()
        return batch, steps.gains

    def _check(self, dataset: Any, rows: list[Any]) -> None:
        times: list[float] = []
        samples: list[Any] = []

        def real() -> Any:
            for row in rows:
                start = time.perf_counter()
                samples.append(dataset[row])
                times.append(time.perf_counter() - start)
            return data.default_collate(samples) if self.collates else samples

        ours = with_end_state(lambda: self._lift(dataset, rows)[0])
        if not identical(ours, theirs := with_end_state(real)):
            self._obstacle = "a check has found other values than its own"
            notice(
                f"Reading {type(dataset).__name__} in bulk gave other values than its __getitem__ "
                "does, so it runs as it is written."
            )
            raise NoFastPath
        self._example = None if orders_of(ours[0]) == orders_of(theirs[0]) else theirs[0]
        if orders_of(self._in_users_order(ours[0])) != orders_of(theirs[0]):
            self._obstacle = "its samples are views with gaps, and go to a collate_fn"
            raise NoFastPath
        self._row_seconds = min(times)
        if self.collates and self._row_seconds < _QUICK:
            many, start = samples * _COLLATED_COPIES, time.perf_counter()
            collate(many)
            self._row_seconds += (time.perf_counter() - start) / len(many)

    def describe(self) -> str:
        """Say how the first rows would be fetched. Of the user's code, only `__len__` is called."""
        try:
            count = min(len(self.dataset), _CHECKED_ROWS) if hasattr(self.dataset, "__len__") else 1
            dataset, rows = _without_subsets(self.dataset, list(range(count)))
            if self._obstacle:
                raise NoFastPath(self._obstacle)
            with generators.preserve_rng_state():
                gains = ", ".join(sorted(self._lift(dataset, rows)[1]))
            way = f"is lifted to whole batches, with these in bulk: {gains}"
            if self._misses >= _PATIENCE:
                way += ". Lately batches were refused or took longer that way, and ran as written"
        except NoFastPath as refusal:
            way = (
                f"takes the plain path, a row at a time. {refusal.where or 'The reason'}: {refusal}"
            )
        except Exception as error:
            way = f"takes the plain path, a row at a time, after {type(error).__name__}: {error}"
        hooked = f" Hooked so far: {', '.join(sorted(self.hooks.used))}." * bool(self.hooks.used)
        return f"Its __getitem__ {way}.{hooked}"


def _is_retry(batches: int) -> bool:
    """Whether what has been given up gets another try in this batch, since things change."""
    return batches in (32, 256) or batches % 2048 == 0


def _samples(sample: Any, count: int) -> list[Any]:
    """Return the separate samples for a user's `collate_fn`.

    It may change them in place, so samples that would share memory are refused.
    """
    for leaf in varying.leaves_of(sample):
        if getattr(leaf, "is_copy", False) or not isinstance(leaf, (Varying, *_IMMUTABLE)):
            raise NoFastPath(
                "its samples share memory with the dataset or each other, and go to a collate_fn"
            )
    arrays = [leaf.array for leaf in varying.leaves_of(sample) if isinstance(leaf, Stack)]
    if any(np.may_share_memory(a, b) for n, a in enumerate(arrays) for b in arrays[:n]):
        raise NoFastPath("the parts of a sample share memory, and go to a collate_fn")
    return list(varying.rows_of(sample, count))
