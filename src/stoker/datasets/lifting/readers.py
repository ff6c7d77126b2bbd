"""Holds what lifting keeps from batch to batch."""

from dataclasses import dataclass, field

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
