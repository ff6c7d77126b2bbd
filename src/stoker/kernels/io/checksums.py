"""The checksums of a mirror's pages, as `storage.remote.pages.write` computes them."""

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.native import kernel


@kernel
def sum_words(words: Array, starts: Ints, stops: Ints, out: Array) -> None:
    """Write the wrapping sum of each range of 64-bit words to `out`, with 1 in place of 0."""
    for i in range(len(starts)):
        total, page = np.uint64(0), words[starts[i] : stops[i]]
        for j in range(len(page)):
            total += page[j]
        out[i] = max(total, np.uint64(1))
