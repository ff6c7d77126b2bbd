"""Functions from places in an epoch to rows. Saved states depend on them, so none may change."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.arrays import Ints, groups, offsets_of
from stoker.batch import keys

Order = Callable[[Ints], Ints]


def sequential(places: Ints) -> Ints:
    return places


def shuffled(key: np.uint64, length: int) -> Order:
    return partial(keys.permute, key, length)


def cumulative(weights: Any, length: int) -> NDArray[np.float64]:
    """The running sum of checked weights, the largest of which is taken as 1."""
    if hasattr(weights, "detach"):
        weights = weights.detach().cpu().double()
    array = np.asarray(weights, np.float64)
    if array.shape != (length,):
        raise ValueError(
            f"weights must have the shape ({length},), one for each row, not {array.shape}"
        )
    if len(bad := np.flatnonzero(~np.isfinite(array) | (array < 0))):
        raise ValueError(
            f"weights must be finite and not negative, but weight {bad[0]} is {array[bad[0]]}"
        )
    if not array.any():
        raise ValueError("weights must not all be zero")
    return np.cumsum(array / array.max())


def weighted(key: np.uint64, sums: NDArray[np.float64]) -> Order:
    """Draws with replacement."""
    below_total = np.nextafter(sums[-1], 0)
    return lambda places: np.searchsorted(sums, keys.uniform(key, places) * below_total, "right")


def window_of(chunks: int) -> int:
    """How many chunks a block shuffle mixes at a time. It depends on the data alone."""
    return min(max(chunks // 16, 4), 64)


def blocked(key: np.uint64, edges: Ints, lanes: int, batch_size: int) -> Order:
    """Shuffles the chunks that start at `edges`, and then the rows of a few chunks at a time.

    Batches are dealt in turn from `lanes` stretches of that order, so that ranks share few chunks.
    """
    count, length = len(edges) - 1, int(edges[-1])
    chunks = keys.permute(key, count, np.arange(count))
    starts = offsets_of(np.diff(edges)[chunks])
    lane = length // (lanes * batch_size) * batch_size
    cuts = np.union1d(starts[:: window_of(count)], [*(np.arange(lanes) * lane), length])

    def order(index_in_epoch: Ints) -> Ints:
        batch, index_in_batch = np.divmod(index_in_epoch, batch_size)
        dealt = batch % lanes * lane + batch // lanes * batch_size + index_in_batch
        index_in_order = np.where(index_in_epoch < lane * lanes, dealt, index_in_epoch)
        window = np.searchsorted(cuts, index_in_order, "right") - 1
        low, size = cuts[window], cuts[window + 1] - cuts[window]
        shuffled_index = low + keys.permute(
            keys.derive(key, -1 - window), size, index_in_order - low
        )
        slot = np.searchsorted(starts, shuffled_index, "right") - 1
        return edges[chunks[slot]] + shuffled_index - starts[slot]

    return order


def endless(order_of: Callable[[int], Order], length: int) -> Order:
    """One pass over the rows after another, each in its own order."""
    order_of = lru_cache(4)(order_of)

    def order(places: Ints) -> Ints:
        if len(places) and (number := int(places.min()) // length) == places.max() // length:
            return order_of(number)(places - number * length)
        passes, inside = np.divmod(places, length)
        rows = np.empty_like(places)
        for number, picks in groups(passes):
            rows[picks] = order_of(number)(inside[picks])
        return rows

    return order
