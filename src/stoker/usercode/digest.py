"""Hashes Python values, with the code of functions and all that they use, for caches on disk.

It works from an allow-list: a value counts as seen only if its exact type is one that is hashed
whole here. A subclass or a wrapper may carry code or state of its own, and so is unknown.
"""

import collections
import copy
import enum
import functools
import hashlib
import re
import sys
import types
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from stoker.batch import transport
from stoker.batch.tensors import from_tensor
from stoker.storage.files import File, MemberFile, RemoteFile
from stoker.storage.folder import Folder
from stoker.usercode import bytecode
from stoker.usercode.known_calls import CALLS, PURE, WRITES
from stoker.usercode.libraries import is_well_known, module_of, package_of
from stoker.usercode.lookup import functions_by_id
from stoker.usercode.tokenizer_state import BACKEND_NAMES, tokenizer_state

# Their `repr` is all there is to them.
_PLAIN = {bool, bytearray, bytes, complex, float, int, range, str, torch.dtype, torch.device}
_PLAIN |= {types.NoneType, types.EllipsisType, types.NotImplementedType, torch.Size, re.RegexFlag}
_PLAIN |= {torch.layout, torch.memory_format}
_SEQUENCES = {list, collections.deque}
_MAPPINGS = {dict, collections.Counter, collections.OrderedDict, collections.defaultdict}

# The calls whose results depend on their arguments and their library's version alone.
_REPEATABLE_CALLS = [call for call in CALLS if call.effect in (PURE, WRITES)]
_REPEATABLE_PACKAGES = {package_of(call.module) for call in _REPEATABLE_CALLS}


class UnknownValue(Exception):
    """Raised for a value whose changes cannot be detected. The message names it."""


class Digest:
    """Hashes values recursively. If the user has `vouched` for unknown ones, they raise nothing."""

    def __init__(self, vouched: bool) -> None:
        self.hash = hashlib.blake2b(digest_size=16)
        self._vouched = vouched
        self._known = functions_by_id(_REPEATABLE_CALLS)
        # By id, the number of each object so far. Holding it keeps its id from being used again.
        self._seen: dict[int, tuple[int, object]] = {}

    def note_unknown(self, what: str) -> None:
        if not self._vouched:
            raise UnknownValue(what)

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
        elif kind in (File, MemberFile, RemoteFile, Folder):
            self.add(value.identity)
        elif isinstance(value, np.generic) and id(kind) in self._known:
            self._add_array(np.asarray(value))
        elif known := self._known.get(id(value)):
            # Its own name would not do: torch makes many functions that are all called `fn`.
            version = getattr(sys.modules[package_of(known.call.module)], "__version__", "")
            self.add(f"{known.call.module}.{known.name} {version}")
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
        digest = copy.copy(self)
        digest.hash = hashlib.blake2b(digest_size=16)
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
        elif kind is types.FunctionType and not is_well_known(module_of(value)):
            self._add_function(value)
        elif kind is types.BuiltinMethodType and _is_bound(value):  # such as `vocab.get`
            self.add((value.__name__, value.__self__))
        elif kind is types.MethodDescriptorType:  # such as `str.lower`
            self.add((value.__name__, value.__objclass__))
        elif id(kind) in self._known and isinstance(value, enum.Enum):
            self.add((kind, value.name))
        elif id(kind) in self._known and _is_module_or_transform(value):
            self.add((kind, vars(value)))
        elif kind is types.MethodType and (state := tokenizer_state(value.__self__)):
            self.add((value.__name__, state))
        elif state := tokenizer_state(value):
            self.add(state)
        else:
            self.note_unknown(getattr(value, "__name__", None) or f"a {kind.__name__}")
            self.add(_what_is_visible(value))

    def _add_function(self, function: types.FunctionType) -> None:
        self.add((function.__code__, function.__defaults__, function.__kwdefaults__))
        self.add(vars(function))
        for load in bytecode.outer_loads(function):
            value = bytecode.value_of(load, function)
            # Of a module, only what the code takes from it counts. One that is passed around is
            # unknown. If the user vouches, other people's modules are left alone, or their inner
            # state would change the key from run to run.
            for name in load.attributes:
                if not isinstance(value, types.ModuleType):
                    break
                if self._vouched and package_of(value.__name__) not in _REPEATABLE_PACKAGES:
                    break
                value = getattr(value, name, None)
            self.add(None if value is bytecode.MISSING else value)

    def _add_code(self, code: types.CodeType) -> None:
        for name in code.co_names:
            if (name.startswith("__") and name.endswith("__")) or name in BACKEND_NAMES:
                self.note_unknown(f"{name}, which {code.co_name} uses")
        if bytecode.operations_in(code) & {"IMPORT_NAME", "STORE_GLOBAL"}:
            self.note_unknown(f"what {code.co_name} imports or assigns")
        arguments = code.co_argcount, code.co_kwonlyargcount, code.co_varnames, code.co_flags
        self.add((code.co_code, code.co_consts, code.co_names, code.co_exceptiontable, arguments))


def _is_bound(method: Any) -> bool:
    return method.__self__ is not None and not isinstance(method.__self__, types.ModuleType)


def _is_dense(tensor: torch.Tensor) -> bool:
    return transport.is_plain(tensor.detach().cpu())


def _is_module_or_transform(value: Any) -> bool:
    """Return whether it is a torch module or a transform, whose state is all in `__dict__`."""
    transform = type(value).__module__.startswith("torchvision.transforms.")
    return transform or isinstance(value, torch.nn.Module)


def _what_is_visible(value: Any) -> Any:
    """What can be seen of an unknown value, so that a labelled cache follows at least that."""
    if isinstance(value, enum.Enum):
        return value.name, value.value
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if isinstance(value, torch.Tensor) and _is_dense(plain := value.as_subclass(torch.Tensor)):
        return plain
    bases: Any = (str, bytes, int, float, tuple, list, dict)
    return next((base(value) for base in bases if isinstance(value, base)), None)
