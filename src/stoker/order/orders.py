"""The orders of an epoch: functions that map each index in the epoch to a row of the dataset.

An order can be evaluated at any index, so an epoch resumes without replaying its start. Saved
states depend on the results, so they must never change.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.arrays import Ints, groups, offsets_of
from stoker.batch import keys
from stoker.query.proportions import scaled_weights

Order = Callable[[Ints], Ints]


def sequential(index_in_epoch: Ints) -> Ints:
    return index_in_epoch


def shuffled(key: np.uint64, length: int) -> Order:
    """Returns the permutation of `range(length)` that `key` selects."""
    return partial(keys.permute, key, length)


def cumulative_weights(weights: Any, length: int) -> NDArray[np.float64]:
    """Checks the weights, scales them so that the largest is 1, and returns their running sum."""
    return np.cumsum(scaled_weights(weights, length, "row"))


def weighted(key: np.uint64, sums: NDArray[np.float64]) -> Order:
    """Returns an order that draws rows with replacement, given the running sum of their weights."""
    # A draw that reached the total would select a row past the end.
    below_total = np.nextafter(sums[-1], 0)
    return lambda index_in_epoch: np.searchsorted(
        sums, keys.uniform(key, index_in_epoch) * below_total, "right"
    )


def chunks_per_window(chunks: int) -> int:
    """Returns how many chunks a block shuffle mixes at a time.

    It depends on the data alone, and not on free memory, so the order is the same on any machine.
    """
    return min(max(chunks // 16, 4), 64)


def blocked(key: np.uint64, edges: Ints, lanes: int, batch_size: int) -> Order:
    """Returns a block shuffle, which shuffles the chunks and then the rows of a few at a time.

    `edges` holds the first row of each chunk, and then the length. The shuffled order is cut into
    `lanes` equal stretches, one for each rank, and batches come from them in turn, so that ranks
    share few chunks.
    """
    chunk_count, length = len(edges) - 1, int(edges[-1])
    shuffled_chunks = keys.permute(key, chunk_count, np.arange(chunk_count))
    starts = offsets_of(np.diff(edges)[shuffled_chunks])
    lane_length = length // (lanes * batch_size) * batch_size
    window_edges = np.union1d(
        starts[:: chunks_per_window(chunk_count)], [*(np.arange(lanes) * lane_length), length]
    )

    def order(index_in_epoch: Ints) -> Ints:
        batch, index_in_batch = np.divmod(index_in_epoch, batch_size)
        interleaved = batch % lanes * lane_length + batch // lanes * batch_size + index_in_batch
        # The rows after the last full round of batches are in no lane, and keep their index.
        index_in_order = np.where(index_in_epoch < lane_length * lanes, interleaved, index_in_epoch)
        window = np.searchsorted(window_edges, index_in_order, "right") - 1
        window_start, window_size = (
            window_edges[window],
            window_edges[window + 1] - window_edges[window],
        )
        shuffled_index = window_start + keys.permute(
            keys.derive(key, -1 - window), window_size, index_in_order - window_start
        )
        slot = np.searchsorted(starts, shuffled_index, "right") - 1
        return edges[shuffled_chunks[slot]] + shuffled_index - starts[slot]

    return order


def endless(order_of: Callable[[int], Order], length: int) -> Order:
    """Returns an order without end, which joins one order of all rows to the next.

    `order_of(n)` gives the order of the nth cycle through the `length` rows.
    """
    order_of = lru_cache(4)(order_of)

    def order(indices: Ints) -> Ints:
        # If all indices are in one cycle, they need no grouping.
        if len(indices) and (cycle := int(indices.min()) // length) == indices.max() // length:
            return order_of(cycle)(indices - cycle * length)
        cycles, index_in_cycle = np.divmod(indices, length)
        rows = np.empty_like(indices)
        for cycle, picks in groups(cycles):
            rows[picks] = order_of(cycle)(index_in_cycle[picks])
        return rows

    return order
