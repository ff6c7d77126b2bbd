"""Kernels that read, decompress and copy bytes."""

from typing import TYPE_CHECKING

from stoker.importing import lazy_submodules

if TYPE_CHECKING:
    from stoker.kernels.io import checksums, chunks, codecs, copy, files, listing, members, sparse  # noqa: F401
else:
    __getattr__ = lazy_submodules(__name__)
