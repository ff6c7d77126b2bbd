"""Each chunk of a lazily filled array is loaded once, and only if it is needed."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stoker.arrays import ints
from stoker.sources.lazy_arrays import Chunks, LazyArrays


@pytest.mark.parametrize("dtype", [">i4", object])
def test_threads_load_each_needed_chunk_once(dtype):
    lazy = LazyArrays(ints([[4, 3], [0, 3], [2, 3]]), np.dtype(dtype), [4, 0, 2])
    loaded = []

    def load(chunks):
        for row in chunks.numbers.tolist():
            loaded.append((chunks.segment, row))
            lazy.arrays[chunks.segment][row] = 10 * chunks.segment + row

    needed = [Chunks(0, ints([3, 1, 1])), Chunks(2, ints([0, 1]))]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: lazy.fill(needed, load), range(8)))
    assert sorted(loaded) == [(0, 1), (0, 3), (2, 0), (2, 1)] and not lazy.is_filled
    lazy.fill([Chunks(0, np.arange(4))], load)
    assert len(loaded) == 6 and lazy.is_filled
    assert [array[:, 2].tolist() for array in lazy.arrays] == [[0, 1, 2, 3], [], [20, 21]]


def test_a_chunk_that_has_failed_is_tried_again():
    lazy = LazyArrays(ints([[2]]), np.dtype("f4"), [1])
    with pytest.raises(ZeroDivisionError):
        lazy.fill([Chunks(0, ints([0]))], lambda chunks: 1 / 0)
    lazy.fill([Chunks(0, ints([0]))], lambda chunks: lazy.arrays[0].fill(7))
    assert lazy.arrays[0].tolist() == [7, 7]
