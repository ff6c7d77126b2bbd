"""Kernels over text and tokens."""

from typing import TYPE_CHECKING

from stoker.importing import lazy_submodules

if TYPE_CHECKING:
    from stoker.kernels.text import lines, members, packing, words  # noqa: F401
else:
    __getattr__ = lazy_submodules(__name__)
