"""Large arrays that all ranks would compute alike, such as where each document is packed.

One process computes them into the cache folder, and the others and later runs map that copy. The
operating system then holds it once for the machine, and can page it out.
"""

import hashlib
import weakref
from collections.abc import Callable
from contextlib import suppress

from stoker.arrays import Array
from stoker.runtime import budget, settings
from stoker.storage import cache, cache_folder

_FEWEST_ROWS = 1 << 17  # fewer are quicker to compute than to look up
_BYTES_PER_ROW = 16  # at most


def is_worth_sharing(rows: int) -> bool:
    with suppress(OSError):
        return rows >= _FEWEST_ROWS and rows * _BYTES_PER_ROW <= cache_folder.cap()
    return False


def key_for(lengths: Array, *recipe: object) -> str | None:
    """Return the key of what follows from some lengths alone, or None if they are too few."""
    if not is_worth_sharing(len(lengths)):
        return None
    return key_of(hashlib.sha256(lengths.data).hexdigest(), lengths.dtype.str, *recipe)


def key_of(*recipe: object) -> str:
    return hashlib.blake2b(ascii(recipe).encode(), digest_size=16).hexdigest()


def get(key: str | None, about: str, make: Callable[[], list[Array]]) -> list[Array]:
    """Return the read-only, flat arrays of `make`.

    Without a `key`, or room on the disk, they are this process's own and count in its budget.
    """

    def build(new_spool: cache.NewSpool) -> list[str]:
        arrays = make()
        for array in arrays:
            new_spool().write(array)
        return [array.dtype.str for array in arrays]

    if key is not None:
        with suppress(cache_folder.CannotWrite):
            entry = cache.get(key, about, build)
            views = [
                data.view(dtype) for data, dtype in zip(entry.arrays, entry.notes, strict=True)
            ]
            for view in views:
                view.flags.writeable = False
                # A finalizer holds its arguments, so the entry is in use while the view lives.
                weakref.finalize(view, lambda _: None, entry)
            return views
    return list(map(held, make()))


def held(array: Array) -> Array:
    """Count an array in the budget for as long as it lives."""
    array.flags.writeable = False  # as a map is, so that kernels are compiled once
    budget.hold(array, array.nbytes)
    return array


def discard(key: str) -> bool:
    """Delete arrays that will not be wanted again, unless some process still uses them."""
    return cache_folder.evict(settings.cache_dir() / f"{key}.stoker")
