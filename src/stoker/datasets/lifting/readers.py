"""Holds what the lifted batches of an epoch share."""

from dataclasses import dataclass, field

from stoker.datasets import guards
from stoker.datasets.lifting.ahead import ReadsAhead
from stoker.datasets.lifting.hdf5 import Hdf5Sources
from stoker.datasets.lifting.images.exact import ExactPlans
from stoker.datasets.lifting.saved_files import SavedFiles
from stoker.media.item_cache import ItemCache


@dataclass
class Readers:
    """Each of these checks, whenever it is used, that what it has kept is still up to date."""

    items: ItemCache | None
    hdf5: Hdf5Sources
    saved: SavedFiles
    # These last one epoch, since a transform's class may be patched before the next.
    plans: ExactPlans = field(default_factory=ExactPlans)
    ahead: ReadsAhead = field(default_factory=ReadsAhead)
    _held: set[guards.Task] = field(default_factory=set)

    def require(self, *tasks: guards.Task) -> None:
        """Raise `NoFastPath` unless the tasks' guards hold. They are checked once an epoch."""
        for task in tasks:
            if task not in self._held:
                guards.check(task)
                self._held.add(task)
