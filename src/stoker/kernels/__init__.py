"""Numba loops that release the GIL and know nothing of formats.

Write `kernels.copy.gather(...)` at the place of use: a module, and Numba with it, is then imported
only when it is needed. Kernels check no bounds unless they say so.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from stoker.importing import few_collections

__all__ = [
    "checksums",
    "chunks",
    "codecs",
    "colors",
    "copy",
    "files",
    "filters",
    "float_colors",
    "headers",
    "lines",
    "listing",
    "members",
    "mixing",
    "packing",
    "passes",
    "pixel_index",
    "pixels",
    "resampling",
    "shuffle",
    "sparse",
    "warps",
    "words",
]

if TYPE_CHECKING:
    from stoker.kernels import (
        checksums,
        chunks,
        codecs,
        colors,
        copy,
        files,
        filters,
        float_colors,
        headers,
        lines,
        listing,
        members,
        mixing,
        packing,
        passes,
        pixel_index,
        pixels,
        resampling,
        shuffle,
        sparse,
        warps,
        words,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(name)
        with few_collections():
            return import_module(f"{__name__}.{name}")
