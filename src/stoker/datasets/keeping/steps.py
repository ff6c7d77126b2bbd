"""One known call in a chain: how to make it, and what is recorded of its result."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from stoker.datasets.equality import identical
from stoker.datasets.keeping import handles, keys
from stoker.datasets.keeping.deferred import DEFERRED_TYPES
from stoker.datasets.keeping.known import Known
from stoker.datasets.keeping.packing import Packed, numbers_of
from stoker.datasets.keeping.rasters import Raster, Scaled, concrete
from stoker.errors import DataError, NoFastPath
from stoker.storage.change_time import settled_version_of

Invoke = Callable[[Callable[..., Any], Any, dict[str, Any]], Any]

_agrees: dict[Callable[..., Any], bool] = {}  # whether each function's stand-in has been right


@dataclass(slots=True)
class Step:
    """`args` and `keywords` may hold deferred values. `invoke` calls from the user's line."""

    known: Known
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    invoke: Invoke
    settings: keys.Settings
    file: tuple[str, tuple[int, ...]] | None = None  # the path and version that it reads

    def run(self, content_of: Callable[[Any], Any]) -> Any:
        """Make the real call, with `content_of` each deferred value."""
        keywords = self.keywords and _filled(self.keywords, content_of)
        return self.invoke(self.known.function, _filled(self.args, content_of), keywords)

    def run_late(self, run: Callable[[], Any]) -> Any:
        """Make a call that was skipped, as it would have gone then."""
        is_same = str(torch.get_default_dtype()) == self.settings.others[0]
        if not is_same or (self.file and settled_version_of(self.file[0]) != self.file[1]):
            raise DataError(
                "the file or torch's default dtype changed while a sample was made, after a read "
                "had been put off. Pass optimize=False to the loader.",
                self.file and self.file[0],
            )
        if np.geterr() == self.settings.numpy_errors:
            return run()
        with np.errstate(**self.settings.numpy_errors):
            return run()


def stand_in_for(known: Known, first: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Return the stand-in's result for `first` and the other arguments, or raise `NoFastPath`.

    Its first result in a process is compared with the library's, which may be of any version.
    """
    function = known.function
    if known.stand_in is None or _agrees.get(function) is False:
        raise NoFastPath
    try:
        result = known.stand_in(function, first, *args, **keywords)
    except (TypeError, KeyError):
        raise NoFastPath from None
    if function not in _agrees:
        theirs = function(concrete(first), *args, **keywords)
        _agrees[function] = result is first or identical(concrete(result), theirs)
        if not _agrees[function]:
            raise NoFastPath
    return result


def _filled(value: Any, content_of: Callable[[Any], Any]) -> Any:
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([_filled(each, content_of) for each in value])
    if kind is dict:
        return {key: _filled(each, content_of) for key, each in value.items()}
    return content_of(value) if kind in DEFERRED_TYPES else value


class Role(enum.IntEnum):
    """What a call's result is."""

    FRESH = 0  # an array, tensor or image with memory of its own, which can be kept
    SMALL = 1  # a value that is part of its record, and ends the chain
    SAME = 2  # one of the arguments
    VIEW = 3  # it shares an argument's memory, so it is never kept, but made again
    HANDLE = 4
    TUPLE = 5  # of fresh and small values


class Record(NamedTuple):
    """What a call gave when it was last made, which is enough to skip it."""

    role: int
    kind: type | None = None
    facts: dict[str, Any] = {}  # noqa: RUF012 (attributes, which nothing changes)
    size: int = 0  # in bytes, or the length of a tuple
    base: int = -1  # the deferred argument that it depends on for its life
    small: bytes = b""
    made_in_pass: int = -1


def record_of(result: Any, arguments: list[Any], small_arguments: list[Any]) -> Record:
    """Describe a result, given what the deferred `arguments` were. Raises `NoFastPath`."""
    for number, argument in enumerate(arguments):
        if result is argument:
            return Record(Role.SAME, base=number)
    source = arguments[0] if arguments else None
    if (facts := handles.facts_of(result, source)) is not None:
        return Record(Role.HANDLE, type(result), facts, base=0 if arguments else -1)
    parts = list(result) if type(result) is tuple else [result]
    if any(_shares_memory(part, each) for part in parts for each in small_arguments):
        raise NoFastPath("it gives a view of one of the user's arrays")
    if type(result) is tuple:
        for number, part in enumerate(parts):
            if any(_shares_memory(part, each) for each in (*arguments, *parts[:number])):
                raise NoFastPath("it gives several views")
        if any(numbers_of(part) is not None or type(part) is Image.Image for part in parts):
            return Record(Role.TUPLE, tuple, size=len(parts))
    elif (record := fresh_record_of(result)) is not None:
        for number, argument in enumerate(arguments):
            if _shares_memory(result, argument):
                return record._replace(role=Role.VIEW, base=number)
        if record.size >= keys.SMALL_BYTES or record.kind is Image.Image:
            return record
    return Record(Role.SMALL, small=Packed(result).to_bytes())


def fresh_record_of(value: Any) -> Record | None:
    """Describe an array, a tensor or an image, and return None for anything else."""
    kind, facts = type(value), dict[str, Any]()
    if kind is Raster or kind is Image.Image:
        width, height = value.size
        facts = {"size": value.size, "width": width, "height": height, "mode": value.mode}
        size = width * height * {"L": 1, "P": 1, "RGB": 3}.get(value.mode, 4)
        return Record(Role.FRESH, Image.Image, facts, size)
    if kind is Scaled:
        facts = {"shape": torch.Size(value.pixels.shape), "ndim": 3, "dtype": torch.float32}
        return Record(Role.FRESH, torch.Tensor, facts, 4 * value.pixels.size)
    if (array := numbers_of(value)) is None:
        return None
    facts = {"shape": value.shape, "ndim": value.ndim, "dtype": value.dtype}
    if kind is np.ndarray:
        facts["size"] = array.size
    return Record(Role.FRESH, kind, facts, array.nbytes)


def _shares_memory(result: Any, argument: Any) -> bool:
    if (theirs := numbers_of(argument)) is None:
        return result is argument and type(result) is Image.Image
    if type(result) is Image.Image:  # `fromarray` maps some modes, and marks them so
        return bool(result.readonly)
    ours = numbers_of(result)
    return ours is not None and (result is argument or np.may_share_memory(ours, theirs))
