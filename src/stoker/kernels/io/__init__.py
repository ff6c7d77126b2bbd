"""Kernels that read, decompress and copy bytes."""

from typing import TYPE_CHECKING

from stoker.importing import lazy_submodules

if TYPE_CHECKING:
    from stoker.kernels.io import (  # noqa: F401
        archives,
        checksums,
        chunks,
        codecs,
        copy,
        files,
        item_index,
        listing,
        members,
        sparse,
    )
else:
    __getattr__ = lazy_submodules(__name__)
