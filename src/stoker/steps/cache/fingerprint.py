"""A digest of all that a step's values depend on, for caches on disk.

It works from an allow-list: a value counts as seen only if its exact type is one that is hashed
whole here. A subclass or a wrapper may carry code or state of its own, and so is unknown.
"""

import builtins
import collections
import dis
import enum
import functools
import hashlib
import re
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from stoker.batch import transport
from stoker.batch.box import LOOSE
from stoker.batch.tensors import from_tensor
from stoker.batch.values import as_array
from stoker.errors import shown
from stoker.query.step import Step
from stoker.steps.stored import Stored
from stoker.storage.files import File, Folder, RemoteFile
from stoker.usercode import pure
from stoker.usercode.tokenizer_state import BACKEND_NAMES, tokenizer_state

# Their `repr` is all there is to them.
_PLAIN = {bool, bytearray, bytes, complex, float, int, range, str, torch.dtype, torch.device}
_PLAIN |= {types.NoneType, types.EllipsisType, types.NotImplementedType, torch.Size, re.RegexFlag}
_PLAIN |= {torch.layout, torch.memory_format}
_SEQUENCES = {list, collections.deque}
_MAPPINGS = {dict, collections.Counter, collections.OrderedDict, collections.defaultdict}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class Unknown(Exception):
    """Raised for a value whose changes cannot be detected. The message names it."""


def fingerprint(step: Step, label: str | None) -> str:
    """Return a hash of a step's data, code and parameters, and of those of all steps before it.

    Raises `Unknown` for what cannot be hashed, unless the user vouches for it with a `label`.
    """
    digest = _Digest(vouched=label is not None, pure_objects=pure.pure_objects())
    digest.add((sys.modules["stoker"].__version__, sys.version, torch.get_default_dtype(), label))
    for part in step.walk():
        digest.add(
            (type(part).__name__, len(part.inputs), repr(part.schema.fields), part.parameters())
        )
        if isinstance(part, Stored):
            segments, contents = part.source.segments, part.source.contents()
            if contents is None:
                digest.unknown("data that another library reads from elsewhere")
                # One label often serves the training and the validation data.
                rows = np.arange(0, segments.length, segments.length // 4 + 1)
                sample = part.source.read(rows, dict.fromkeys(part.source.fields, LOOSE))
                files = [File(path) for path in segments.paths if path]
                contents = [files, segments.length, list(map(as_array, sample.values()))]
            digest.add((list(map(shown, segments.paths)), list(segments.groups or ()), contents))
    return digest.hash.hexdigest()


class _Digest:
    """Hashes Python values recursively, including functions and the globals that they use."""

    def __init__(self, vouched: bool, pure_objects: dict[int, str]) -> None:
        self.hash = hashlib.blake2b(digest_size=16)
        self._has_label, self._pure = vouched, pure_objects
        # By id, the number of each object so far. Holding it keeps its id from being used again.
        self._seen: dict[int, tuple[int, object]] = {}

    def unknown(self, what: str) -> None:
        if not self._has_label:
            raise Unknown(what)

    def add(self, value: Any) -> None:
        kind = type(value)
        self.hash.update(f"<{kind.__name__}>".encode())
        if kind in _PLAIN or isinstance(value, np.dtype):
            self.hash.update(ascii(value).encode())
        elif kind is tuple:
            self._add_all(value)
        elif kind in (set, frozenset):
            self._add_all(sorted(map(self._digest_of, value)))  # their order changes with the run
        elif kind is slice:
            self._add_all((value.start, value.stop, value.step))
        elif kind is types.CodeType:
            self._add_code(value)
        elif kind in (File, RemoteFile, Folder):
            self.add(value.identity)
        elif isinstance(value, np.generic) and id(kind) in self._pure:
            self._add_array(np.asarray(value))
        elif id(value) in self._pure:
            self.add(self._pure[id(value)])
        elif id(value) in self._seen:
            self.add(self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            self._add_object(value)

    def _add_all(self, items: Collection[Any]) -> None:
        self.add(len(items))
        for item in items:
            self.add(item)

    def _digest_of(self, value: Any) -> bytes:
        digest = _Digest(self._has_label, self._pure)
        digest._seen = dict(self._seen) if type(value) not in _PLAIN else {}
        digest.add(value)
        return digest.hash.digest()

    def _add_array(self, array: Any) -> None:
        self.add((array.dtype, dict(array.dtype.metadata or {}), array.shape, array.strides))
        if array.dtype.hasobject:
            self._add_all(array.ravel().tolist())
        else:
            self.hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def _add_object(self, value: Any) -> None:
        kind = type(value)
        if kind in _SEQUENCES:
            self._add_all([*value, getattr(value, "maxlen", None)])
        elif kind in _MAPPINGS:
            self.add((tuple(value.items()), getattr(value, "default_factory", None)))
            self._add_all(getattr(value, "__dict__", {}).items())
        elif kind in (np.ndarray, np.memmap):  # noqa: TID251 (only the type)
            self._add_array(value)
        elif kind in (torch.Tensor, torch.nn.Parameter) and _is_dense(value):
            self.add((vars(value), value.grad if value.is_leaf else None))
            self._add_array(from_tensor(value))
        elif kind is functools.partial:
            self.add((value.func, value.args, value.keywords, vars(value)))
        elif kind is re.Pattern:
            self.add((value.pattern, value.flags))
        elif kind is types.FunctionType and not _is_from_library(value):
            self._add_function(value)
        elif kind is types.BuiltinMethodType and _is_bound(value):  # such as `vocab.get`
            self.add((value.__name__, value.__self__))
        elif kind is types.MethodDescriptorType:  # such as `str.lower`
            self.add((value.__name__, value.__objclass__))
        elif id(kind) in self._pure and isinstance(value, enum.Enum):
            self.add((kind, value.name))
        elif id(kind) in self._pure and _is_module_or_transform(value):
            self.add((kind, vars(value)))
        elif kind is types.MethodType and (state := tokenizer_state(value.__self__)):
            self.add((value.__name__, state))
        elif state := tokenizer_state(value):
            self.add(state)
        else:
            self.unknown(getattr(value, "__name__", None) or f"a {kind.__name__}")
            self.add(_visible_part(value))

    def _add_function(self, function: types.FunctionType) -> None:
        self.add((function.__code__, function.__defaults__, function.__kwdefaults__))
        self.add(vars(function))
        for value, attributes in _external_values(function):
            # Of a module, only what the code takes from it counts. One that is passed around is
            # unknown. With a label, other people's modules are left alone, or their inner state
            # would change the key from run to run.
            while isinstance(value, types.ModuleType) and attributes:
                if self._has_label and value.__name__.partition(".")[0] not in pure.LIBRARIES:
                    break
                value = getattr(value, attributes.pop(0), None)
            self.add(value)

    def _add_code(self, code: types.CodeType) -> None:
        for name in code.co_names:
            if (name.startswith("__") and name.endswith("__")) or name in BACKEND_NAMES:
                self.unknown(f"{name}, which {code.co_name} uses")
        if any(op.opname in ("IMPORT_NAME", "STORE_GLOBAL") for op in dis.get_instructions(code)):
            self.unknown(f"what {code.co_name} imports or assigns")
        arguments = code.co_argcount, code.co_kwonlyargcount, code.co_varnames, code.co_flags
        self.add((code.co_code, code.co_consts, code.co_names, code.co_exceptiontable, arguments))


def _external_values(function: types.FunctionType) -> Iterator[tuple[Any, list[str]]]:
    """Each value that a function loads from outside, and the attributes that it then takes."""
    outer, enclosed = collections.ChainMap(function.__globals__, vars(builtins)), {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is still empty
            enclosed[name] = cell.cell_contents
    codes = [function.__code__]
    for code in codes:
        codes += [const for const in code.co_consts if isinstance(const, types.CodeType)]
        ops = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
        for number, op in enumerate(ops):
            if re.fullmatch(r"LOAD_\w*(GLOBALS?|NAME|DEREF)", op.opname):
                scope: Mapping[str, Any] = enclosed if op.opname.endswith("DEREF") else outer
                chain = takewhile(lambda op: op.opname in _ATTRIBUTE_LOADS, ops[number + 1 :])
                yield scope.get(op.argval), [attribute.argval for attribute in chain]


def _is_from_library(function: types.FunctionType) -> bool:
    package = pure.package_of(function)
    return package in pure.LIBRARIES or package in sys.stdlib_module_names


def _is_bound(method: Any) -> bool:
    return method.__self__ is not None and not isinstance(method.__self__, types.ModuleType)


def _is_dense(tensor: torch.Tensor) -> bool:
    return transport.is_plain(tensor.detach().cpu())


def _is_module_or_transform(value: Any) -> bool:
    """Return whether it is a torch module or a transform, whose state is all in `__dict__`."""
    transform = type(value).__module__.startswith("torchvision.transforms.")
    return transform or isinstance(value, torch.nn.Module)


def _visible_part(value: Any) -> Any:
    """What can be seen of an unknown value, so that a labelled cache follows at least that."""
    if isinstance(value, enum.Enum):
        return value.name, value.value
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if isinstance(value, torch.Tensor) and _is_dense(plain := value.as_subclass(torch.Tensor)):
        return plain
    bases: Any = (str, bytes, int, float, tuple, list, dict)
    return next((base(value) for base in bases if isinstance(value, base)), None)
