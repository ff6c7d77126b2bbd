"""Numba loops that release the GIL and know nothing of formats.

Write `kernels.io.copy.gather(...)` at the place of use: a module, and Numba with it, is then
imported only when it is needed. Kernels check no bounds unless they say so.
"""

from typing import TYPE_CHECKING

from stoker.importing import lazy_submodules

if TYPE_CHECKING:
    from stoker.kernels import audio, image, io, mixing, shuffle, text  # noqa: F401
else:
    __getattr__ = lazy_submodules(__name__)
