"""What every operation is."""

import numpy as np

from stoker.arrays import Array
from stoker.media.image.draws import Draws
from stoker.media.image.surface import Surface

Size = tuple[int, int]  # height and width


class Operation:
    """One transform, for a whole batch. Subclasses are frozen dataclasses of its options."""

    @property
    def is_random(self) -> bool:
        return False

    def run(self, surface: Surface, draws: Draws) -> None:
        """Apply it to the chosen images. It must draw alike for every kind of surface."""
        raise NotImplementedError

    def size_after(self, size: Size | None) -> Size | None:
        """Return the size of all results, for images of `size`. None is a size that varies."""
        return size

    def run_where(self, mask: Array, surface: Surface, draws: Draws) -> None:
        """Apply it to those of the chosen images for which `mask` is true."""
        indices = np.flatnonzero(mask)
        if len(indices) or surface.is_trial:
            with surface.only(indices):
                self.run(surface, draws[indices])
