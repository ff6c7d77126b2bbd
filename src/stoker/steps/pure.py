"""The library functions and classes whose results depend on their arguments and version alone.

This is an allow-list of the objects themselves. A name or `__module__` would not do, since a
wrapper copies both from what it wraps.
"""

import builtins
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

# All that these modules export.
_WHOLE = """
    base64 bisect cmath collections copy functools hashlib heapq html itertools json math operator
    re statistics string struct textwrap unicodedata zlib
    numpy.fft numpy.linalg numpy.lib.stride_tricks
    scipy.fft scipy.interpolate scipy.linalg scipy.ndimage scipy.signal scipy.spatial
    scipy.special scipy.stats
    PIL.ImageChops PIL.ImageEnhance PIL.ImageFilter PIL.ImageOps
    torch.nn torch.nn.utils.rnn torchvision.tv_tensors torchvision.transforms
    torchvision.transforms.functional torchvision.transforms.v2
    torchvision.transforms.v2.functional
"""
# Modules that can also read files, the clock or the interpreter's state.
_PARTLY = {
    "builtins": """abs all any ascii bin bool bytearray bytes callable chr complex dict divmod
        enumerate filter float format frozenset hasattr hex int isinstance issubclass iter len list
        map max memoryview min next object oct ord pow print range repr reversed round set slice
        sorted str sum tuple type zip""",
    "io": "BytesIO StringIO",
    "numpy": """arange array asanyarray asarray ascontiguousarray asfortranarray blackman dtype
        empty errstate eye finfo frombuffer fromiter fromstring full hamming hanning identity iinfo
        indices isscalar ndarray ndindex ones require tri tril_indices triu_indices zeros""",
    "torch": """BoolTensor FloatTensor LongTensor Size Tensor arange as_tensor empty eye finfo
        from_numpy frombuffer full hamming_window hann_window iinfo inference_mode is_tensor
        linspace no_grad ones tensor zeros""",
    "PIL.Image": "Image Resampling Transform Transpose blend fromarray frombytes merge new",
}
_RANDOM = re.compile(r"rand.*|bernoulli|multinomial|normal|poisson")

LIBRARIES = {name.partition(".")[0] for name in [*_WHOLE.split(), *_PARTLY]}


def pure_objects() -> dict[int, str]:
    """By `id`, the name and version of each. Libraries that are not imported are left out."""
    found: dict[int, str] = {}
    for module, name, value in _candidates():
        library = module.partition(".")[0]
        # A function that has been patched into a library has globals from elsewhere.
        patched = isinstance(value, types.FunctionType) and package_of(value) not in LIBRARIES
        if callable(value) and not patched and not _RANDOM.fullmatch(name):
            version = getattr(sys.modules[library], "__version__", "")
            own = getattr(value, "__module__", ""), getattr(value, "__qualname__", name)
            found.setdefault(id(value), f"{own} {version}")
    return found


def package_of(function: types.FunctionType) -> str:
    """The top-level package in which a function was really defined."""
    return str(function.__globals__.get("__name__")).partition(".")[0]


def _candidates() -> Iterator[tuple[str, str, Any]]:
    """Each object, after its module and its name there."""
    for module in _WHOLE.split():
        exports = vars(sys.modules[module]) if module in sys.modules else {}
        for name in exports.get("__all__") or [n for n in exports if not n.startswith("_")]:
            yield module, name, exports.get(name)
    for module, names in _PARTLY.items():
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
    for functions in torch.overrides.get_overridable_functions().values():
        yield from (("torch", function.__name__, function) for function in functions)
