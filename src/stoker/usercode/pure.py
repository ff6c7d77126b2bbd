"""The library functions and classes whose results depend on their arguments and version alone.

This is an allow-list of the objects themselves. A name or `__module__` would not do, since a
wrapper copies both from what it wraps.
"""

import builtins
import re
import sys
import types
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import numpy as np
import torch

# All that these modules export.
_PURE_MODULES = """
    base64 bisect cmath collections copy functools hashlib heapq html itertools json math operator
    re statistics string struct textwrap unicodedata zlib
    numpy.char numpy.fft numpy.lib.stride_tricks numpy.linalg numpy.ma numpy.polynomial
    numpy.polynomial.polynomial numpy.strings
    scipy.fft scipy.interpolate scipy.linalg scipy.ndimage scipy.signal scipy.spatial
    scipy.special scipy.stats
    PIL.ImageChops PIL.ImageEnhance PIL.ImageFilter PIL.ImageOps
    torch.nn torch.nn.utils.rnn torchvision.tv_tensors torchvision.transforms
    torchvision.transforms.functional torchvision.transforms.v2
    torchvision.transforms.v2.functional
"""
# Modules that can also read files, the clock or the interpreter's state.
_PARTLY_PURE_MODULES = {
    "builtins": """abs all any ascii bin bool bytearray bytes callable chr complex dict divmod
        enumerate filter float format frozenset hasattr hex int isinstance issubclass iter len list
        map max memoryview min next object oct ord pow print range repr reversed round set slice
        sorted str sum tuple type zip""",
    "io": "BytesIO StringIO",
    "numpy": """arange array asanyarray asarray ascontiguousarray asfortranarray blackman dtype
        empty errstate eye finfo frombuffer fromiter fromstring full hamming hanning identity iinfo
        indices isscalar ndarray ndindex ones require tri tril_indices triu_indices zeros
        bartlett c_ index_exp kaiser mgrid ogrid r_ s_""",
    "torch": """BoolTensor FloatTensor LongTensor Size Tensor arange as_tensor empty eye finfo
        from_numpy frombuffer full hamming_window hann_window iinfo inference_mode is_tensor
        linspace no_grad ones tensor zeros ByteTensor DoubleTensor HalfTensor IntTensor ShortTensor
        get_default_dtype""",
    "PIL.Image": "Image Resampling Transform Transpose blend fromarray frombytes merge new",
}
_RANDOM = re.compile(r"rand.*|bernoulli|multinomial|normal|poisson")

LIBRARIES = {name.partition(".")[0] for name in [*_PURE_MODULES.split(), *_PARTLY_PURE_MODULES]}


def pure_objects() -> dict[int, str]:
    """Map the `id` of each allowed object to its exported name and its library's version.

    Their own names would not do: torch makes many functions that are all called `fn`. Libraries
    that are not imported are left out.
    """
    found: dict[int, str] = {}
    # SciPy exports some of NumPy's functions again, and is imported in one run but not the next.
    for module, name, value in sorted(_candidates(), key=lambda each: each[0].startswith("scipy")):
        library = module.partition(".")[0]
        # A function that has been patched into a library has globals from elsewhere.
        patched = isinstance(value, types.FunctionType) and package_of(value) not in LIBRARIES
        usable = callable(value) or (module == "numpy" and value is not None)  # as `np.s_` is
        if usable and not patched and not _RANDOM.fullmatch(name):
            version = getattr(sys.modules[library], "__version__", "")
            found.setdefault(id(value), f"{module}.{name} {version}")
    return found


def package_of(function: types.FunctionType) -> str:
    """The top-level package in which a function was really defined."""
    return str(function.__globals__.get("__name__")).partition(".")[0]


def _candidates() -> Iterator[tuple[str, str, Any]]:
    """Each object, after its module and its name there."""
    for module in _PURE_MODULES.split():
        # NumPy imports its parts on first use, and what they share must get one name in all runs.
        loaded = import_module(module) if module.startswith("numpy.") else sys.modules.get(module)
        exports = vars(loaded) if loaded else {}
        for name in exports.get("__all__") or [n for n in exports if not n.startswith("_")]:
            yield module, name, exports.get(name)
    for module, names in _PARTLY_PURE_MODULES.items():
        for name in names.split():
            yield module, name, getattr(sys.modules.get(module), name, None)
    for name, value in vars(builtins).items():
        if isinstance(value, type) and issubclass(value, BaseException):
            yield "builtins", name, value
    # Functions that arrays and tensors can override compute on them, and open no file to read.
    for name, value in vars(np).items():
        scalar_type = isinstance(value, type) and issubclass(value, np.generic)
        if scalar_type or isinstance(value, np.ufunc | type(np.sum)):
            yield "numpy", name, value
    overridable = torch.overrides.get_overridable_functions()
    for space in (torch, torch.fft, torch.linalg, torch.nn.functional, torch.special):
        functions = set(map(id, overridable[space] + overridable[torch.functional]))
        for name, value in sorted(vars(space).items()):
            if id(value) in functions:
                yield space.__name__, name, value
