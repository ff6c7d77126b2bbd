"""What a loader keeps from one epoch to the next. It all goes when the loader does."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from stoker.datasets.fetcher import Fetcher
from stoker.loader.workers.processes import PersistentWorkers
from stoker.media.item_cache import ItemCache
from stoker.runtime.notices import Notices


@dataclass
class EndlessStream:
    """The batches that a stream's epochs of `num_batches` share, and how many have been given."""

    begun_with: object  # the options that loading a state may change
    batches: Iterator[Any] = field(default_factory=lambda: iter(()))
    delivered: int | None = 0  # None while a batch is being made


@dataclass
class Resources:
    """Nothing in here may refer to the loader, or workers would live on until a collection."""

    notices: Notices = field(default_factory=Notices)
    fetcher: Fetcher | None = None  # the last epoch's, with what it has learnt
    items: ItemCache | None = None  # decoded ones, shared with the dataset's other loaders
    workers: PersistentWorkers = field(default_factory=PersistentWorkers)
    iterator: "weakref.ref[Any] | None" = None  # the one that persistent workers serve
    stream: EndlessStream | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a loader starts with nothing but what has been said."""
        return Resources, (self.notices,)
