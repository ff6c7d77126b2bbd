"""Finds where a mask is not zero, for crops that are to hold some of it."""

import numpy as np

from stoker.arrays import Array, Ints, ints
from stoker.batch import keys
from stoker.runtime.threads import parallel_map
from stoker.steps.decode.whole_rows import WholeRows

_MOST_POINTS = 1024  # that stand for the foreground of one mask
_MOST_MASKS = 8192  # whose points are remembered, which then take 32 MB
_KEY = keys.key_of("foreground")


class Foreground:
    """Gives some nonzero points of each row, as flat indices into its last `axes` axes.

    The points depend on the mask alone, so remembering them changes no crop.
    """

    def __init__(self, axes: int) -> None:
        self._axes = axes
        self._known: dict[bytes, Array] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Foreground, (self._axes,)

    def points(self, masks: WholeRows, positions: Ints) -> list[Array]:
        names = masks.keys()
        found = {n: self._known.get(names.get(n, b"")) for n in positions.tolist()}
        missing = [position for position, points in found.items() if points is None]
        searched = parallel_map(self._search, masks.whole(ints(missing)))
        for position, points in zip(missing, searched, strict=True):
            found[position] = points
            if position in names and len(self._known) < _MOST_MASKS:
                self._known[names[position]] = points
        return [points for points in found.values() if points is not None]

    def _search(self, mask: Array) -> Array:
        is_set = mask != 0
        if leading := tuple(range(mask.ndim - self._axes)):
            is_set = is_set.any(axis=leading)
        points = np.flatnonzero(is_set)
        if len(points) > _MOST_POINTS:
            # One from each stretch, at random, since even steps could all fall on one column.
            stretches = np.arange(_MOST_POINTS)
            shares = (stretches + keys.uniform(_KEY, stretches)) / _MOST_POINTS
            points = points[(shares * len(points)).astype(np.int64)]
        return points.astype(np.min_scalar_type(is_set.size))
