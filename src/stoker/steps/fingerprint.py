"""A digest of all that a step's values depend on, for caches on disk. It never guesses."""

import dis
import enum
import functools
import hashlib
import os
import re
import sys
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from stoker.batch.tensors import from_tensor
from stoker.errors import DataError
from stoker.steps.step import Step
from stoker.steps.stored import Stored
from stoker.storage.files import File

# Libraries whose results depend on their arguments and their version alone, but for `_OUTSIDE`.
_PURE = """bisect builtins cmath collections functools heapq itertools json math numpy operator
_operator PIL re scipy statistics string struct torch torchvision unicodedata zlib"""
_OUTSIDE = re.compile(
    r"open|input|eval|exec|compile|getattr|globals|vars|__\w+__|id|hash|(np)?load(txt|mat|_\w+)?|"
    r"(im)?read(_\w+)?|from_?file|fromregex|genfromtxt|memmap|from_pretrained|decode_image|"
    r"io|os|sys|hub|datasets|models|truetype|random|rand(n|int|perm)?(_like)?"
)


class Unknown(Exception):
    """Says what it is whose changes could not be seen."""


def fingerprint(step: Step, label: str | None) -> str:
    """With a `label`, the user answers for whatever cannot be seen."""
    digest = _Digest(label is not None)
    digest.add((sys.modules["stoker"].__version__, label))
    for part in step.walk():
        digest.add((type(part).__name__, len(part.inputs), part.recipe()))
        if isinstance(part, Stored):
            paths, contents = part.source.segments.paths, part.source.contents()
            digest.add([_stamp(paths[number]) for number in range(len(paths)) if paths[number]])
            if contents is None:
                digest.unknown("data that another library reads from elsewhere")
            digest.add(contents)
    return digest.hash.hexdigest()


def _stamp(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError as error:
        raise DataError(
            f"cannot find the file ({error.strerror}). Open the table again.", path
        ) from error
    return f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class _Digest:
    def __init__(self, vouched: bool) -> None:
        self.hash = hashlib.blake2b(digest_size=16)
        self._vouched = vouched
        self._depths: dict[int, int] = {}  # by id, of the objects that are being added

    def unknown(self, what: str) -> None:
        if not self._vouched:
            raise Unknown(what)

    def add(self, value: Any) -> None:
        self.hash.update(f"<{type(value).__name__}>".encode())
        plain = (str, bytes, int, float, complex, range, slice, np.dtype, torch.dtype, enum.Enum)
        if value is None or value is ... or isinstance(value, plain):
            self.hash.update(repr(value).encode())
        elif isinstance(value, np.ndarray | np.generic | torch.Tensor):
            array = from_tensor(value) if isinstance(value, torch.Tensor) else np.asarray(value)
            self.add((array.dtype, array.shape, array.tolist() if array.dtype.hasobject else None))
            if not array.dtype.hasobject:
                self.hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        elif type(value) in (set, frozenset) and all(isinstance(item, plain) for item in value):
            self.add(sorted(map(repr, value)))
        elif isinstance(value, tuple):
            self._add_all(value)
        elif id(value) in self._depths:  # it contains itself
            self.add(self._depths[id(value)])
        else:
            self._depths[id(value)] = len(self._depths)
            self._add_object(value)
            del self._depths[id(value)]

    def _add_all(self, items: Any) -> None:
        self.add(len(items))
        for item in items:
            self.add(item)

    def _add_object(self, value: Any) -> None:
        module = _module_of(value)
        library = module.partition(".")[0]
        name = getattr(value, "__name__", None) or f"a {type(value).__name__}"
        pure = library in _PURE.split()
        named = hasattr(value, "__name__")
        if type(value) is list:
            self._add_all(value)
        elif isinstance(value, Mapping) and library in ("builtins", "collections"):
            self.add((tuple(value.items()), getattr(value, "default_factory", None)))
        elif isinstance(value, File):
            self.add(_stamp(value.path))
        elif isinstance(value, functools.partial):
            self.add((value.func, value.args, value.keywords))
        elif isinstance(value, re.Pattern):
            self.add((value.pattern, value.flags))
        elif isinstance(value, types.CodeType):
            self._add_code(value)
        elif isinstance(value, types.FunctionType) and not pure:
            self._add_function(value)
        elif not pure or _OUTSIDE.fullmatch(name) or "random" in module:
            self.unknown(name)
        elif isinstance(value, torch.nn.Module) or (library == "torchvision" and not named):
            self.add((type(value), vars(value)))
        elif named and not isinstance(value, types.MethodType):
            version = str(getattr(sys.modules[library], "__version__", sys.version))
            bound = getattr(value, "__self__", None)
            owner = None if isinstance(bound, types.ModuleType) else bound
            self.add((module, name, version, _closure(value), owner))
        else:
            self.unknown(name)

    def _add_function(self, function: types.FunctionType) -> None:
        defaults = function.__defaults__, function.__kwdefaults__
        self.add((function.__code__, *defaults, _closure(function), vars(function)))
        codes = [function.__code__]
        for code in codes:
            codes += [const for const in code.co_consts if isinstance(const, types.CodeType)]
            for op in dis.get_instructions(code):
                if op.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                    self.add(function.__globals__.get(op.argval))

    def _add_code(self, code: types.CodeType) -> None:
        for name in filter(_OUTSIDE.fullmatch, code.co_names):
            self.unknown(f"{name}, which {code.co_name} uses")
        if any(op.opname in ("IMPORT_NAME", "STORE_GLOBAL") for op in dis.get_instructions(code)):
            self.unknown(f"what {code.co_name} imports or assigns")
        shape = code.co_argcount, code.co_varnames, code.co_exceptiontable, sys.version
        self.add((code.co_code, code.co_consts, code.co_names, shape))


def _module_of(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__
    defined = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
    return (value if defined else type(value)).__module__ or ""


def _closure(function: Any) -> list[Any]:
    return [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
