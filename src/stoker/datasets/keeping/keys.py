"""All that a known call's result depends on: its small arguments, and the libraries' settings."""

import enum
import marshal
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFile

from stoker.datasets.keeping.deferred import Container, Deferred
from stoker.datasets.keeping.packing import numbers_of
from stoker.errors import NoFastPath
from stoker.usercode.libraries import is_well_known

SMALL_BYTES = 8192  # an array below this is taken by its value, and ends a chain
_MOST_ITEMS = 1024
_ATOMS = {type(None), type(...), bool, int, float, str, bytes}
# With one of these, a call may change an argument, or depend on more than a file's content.
_UNSAFE_KEYWORDS = {
    *("out", "output", "dst", "inplace", "in_place", "overwrite_input", "copy"),
    *("mmap", "swmr", "driver", "caching", "defer_size", "keep_file_open", "opener"),
}
_QUIET = {"ignore", "warn", "raise"}  # NumPy's other ways with errors call or print something


class Settings(NamedTuple):
    numpy_errors: dict[str, Any]
    dtype: torch.dtype
    pillows: tuple[Any, Any]  # its limit of pixels, and whether it loads truncated files
    key: bytes  # of these and the others

    @property
    def is_current(self) -> bool:
        pillows = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
        return (self.numpy_errors, self.pillows) == (np.geterr(), pillows)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Put those of NumPy and Pillow back for a while."""
        now = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = self.pillows
        try:
            with np.errstate(**self.numpy_errors):
                yield
        finally:
            Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = now


_last: tuple[tuple[Any, ...], Settings | str] = (
    (),
    "",
)  # the settings as last seen, or what is wrong


def current_settings() -> Settings:
    """Raises `NoFastPath` under settings with which a skipped call would be missed."""
    global _last
    is_in_mode = torch.overrides.has_torch_function_unary(0) or torch.is_autocast_enabled("cpu")
    is_in_mode |= torch.is_inference_mode_enabled()
    limits = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    now = warnings.filters, np.geterr(), torch.get_default_dtype(), is_in_mode, limits
    seen, settings = _last
    if now != seen:
        _last = seen, settings = (list(now[0]), *now[1:]), _settings_of(*now)
    if isinstance(settings, str):
        raise NoFastPath(settings)
    return settings


def _settings_of(
    filters: Any, errors: Any, dtype: torch.dtype, is_in_mode: bool, limits: Any
) -> Settings | str:
    # By default a warning is shown once, so that the real call of a first epoch is enough.
    strict = tuple(each[2] for each in filters if each[0] in ("error", "always", "all"))
    usual = UserWarning, RuntimeWarning, Image.DecompressionBombWarning
    if any(issubclass(kind, strict) for kind in usual) or not _QUIET.issuperset(errors.values()):
        return "each warning is to be shown or raised"
    if is_in_mode:
        return "torch has a default device or another mode"
    return Settings(errors, dtype, limits, repr((errors, dtype, limits)).encode())


def path_of(value: Any) -> str | None:
    is_path = isinstance(value, PurePath) and is_well_known(type(value).__module__)
    return str(os.fspath(value)) if is_path or type(value) in (str, np.str_) else None


def describe(args: tuple[Any, ...], keywords: dict[str, Any], deferred: list[Any]) -> bytes:
    """Return small arguments by value and type, and collect the `deferred` ones among them."""
    if not _UNSAFE_KEYWORDS.isdisjoint(keywords):
        raise NoFastPath("it may work in place")
    # Later versions note which strings are interned, and so differ for equal values.
    try:
        return marshal.dumps((_plain(args, deferred), keywords and _plain(keywords, deferred)), 2)
    except RecursionError:
        raise NoFastPath("an argument holds itself") from None


def _plain(value: Any, deferred: list[Any]) -> Any:
    """Return the value in types that `marshal` takes. Only a list stands for a list."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind in (tuple, list, torch.Size) and len(value) <= _MOST_ITEMS:
        items = [each if type(each) in _ATOMS else _plain(each, deferred) for each in value]
        return items if kind is list else (kind.__name__, items)
    if kind is dict and len(value) <= _MOST_ITEMS:
        return "dict", _plain([*value], deferred), _plain([*value.values()], deferred)
    if kind is Container:
        return _plain(value.items, deferred)
    if issubclass(kind, Deferred):
        deferred.append(value)
        return ("deferred",)
    if kind is slice:
        return "slice", _plain([value.start, value.stop, value.step], deferred)
    if kind is torch.Tensor and (array := numbers_of(value)) is not None:
        return "tensor", _plain(array, deferred)
    if kind is np.ndarray or (issubclass(kind, np.generic) and kind.__module__ == "numpy"):
        # A snapshot of one that is not contiguous would have other strides.
        if value.nbytes < SMALL_BYTES and value.dtype.kind in "biufcU" and value.flags.forc:
            return (
                kind.__name__,
                value.dtype.str + value.dtype.char,
                value.shape,
                value.strides,
                value.tobytes(),
            )
    elif kind is type and value.__module__ in ("builtins", "numpy"):
        return "type", value.__module__, value.__name__
    elif issubclass(kind, np.dtype | torch.dtype | torch.device | enum.Enum):
        if is_well_known(kind.__module__):
            return kind.__name__, value.name if issubclass(kind, enum.Enum) else repr(value)
    elif kind is type(torch.FloatTensor):
        return "tensor type", repr(value)
    raise NoFastPath(f"it is given a {kind.__name__}")


def snapshot(value: Any) -> Any:
    """Copy what could be changed in arguments that `describe` has taken, before they are used."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([each if type(each) in _ATOMS else snapshot(each) for each in value])
    if kind is dict:
        return {key: snapshot(each) for key, each in value.items()}
    if kind is slice:  # whose bounds may be tensors
        return slice(*map(snapshot, (value.start, value.stop, value.step)))
    if kind is np.ndarray:
        return value.copy("K")
    return value.clone() if kind is torch.Tensor else value
