"""What each kind of step means when it is made for all rows at once: indexing, attributes, calls.

A step is made in bulk if there is a rule for it, row by row on real objects if it is on the
allow-list, and otherwise the batch is refused. No step changes anything that outlives the batch.
"""

import collections
import inspect
import operator
import os
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from stoker.datasets.lifting import array_rules, frames, purity
from stoker.datasets.lifting.exact_transforms import ExactPlans
from stoker.datasets.lifting.files import Hdf5Sources, SavedFiles, is_h5py
from stoker.datasets.lifting.image_calls import ImageCalls, made_transform
from stoker.datasets.lifting.pictures import Pictures
from stoker.datasets.lifting.purity import is_any
from stoker.datasets.lifting.varying import (
    Each,
    Stack,
    Varying,
    as_indices,
    leaves_of,
    rows_of,
    varies,
)
from stoker.errors import NoFastPath
from stoker.media.image.operations import registry
from stoker.media.image.pixel_cache import PixelCache
from stoker.usercode.libraries import is_library

_MISSING = object()
_FRAME_ROWS = (frames.FrameRows, frames.FrameWindows, frames.CastRows)
_FRAME_PARTS = (*_FRAME_ROWS, frames.Indexer, frames.RowIndexer)
_TUPLE_FIELD = type(vars(collections.namedtuple("Pair", "first"))["first"])
_INDEXABLE = {list, tuple, dict, str}


@dataclass
class Readers:
    """What outlives a batch. Each part checks, whenever it is used, that it is still up to date."""

    pixels: PixelCache | None = None
    plans: ExactPlans = field(default_factory=ExactPlans)
    hdf5: Hdf5Sources = field(default_factory=Hdf5Sources)
    saved: SavedFiles = field(default_factory=SavedFiles)

    @property
    def kept_bytes(self) -> int:
        return self.pixels.used if self.pixels else 0

    def slack_since(self, kept_bytes: int) -> int:
        """Return how many times slower than the user's code a step may have been.

        Decoding into the cache takes longer than just decoding, and pays from the next epoch on.
        """
        return 4 if self.kept_bytes > kept_bytes else 1


@dataclass(frozen=True)
class Method:
    """A method of a library's object, which can only be called."""

    owner: Any
    name: str


class Semantics:
    """Carries out the steps of one batch of `count` rows.

    `follow` interprets a call of one of the user's functions. `gains` names what was done in bulk.
    """

    def __init__(self, count: int, readers: Readers, follow: Callable[..., Any]) -> None:
        self.count, self._readers, self._follow = count, readers, follow
        self.images = ImageCalls(readers.plans, readers.pixels)
        self.gains: set[str] = set()
        self.opened: list[Any] = []  # HDF5 files, to be closed with the batch
        self.own_containers: dict[int, Any] = {}  # by `id`: those that the function has built
        self._is_relaid = False  # whether some rows have another memory layout than the user's

    def close(self) -> None:
        """Close the files that the function has opened, and let go of the batch's memory."""
        for file in self.opened:
            file.close()
        self.images.batch.pictures.clear()
        self.own_containers.clear()

    def row_by_row(self, function: Callable[..., Any], *values: Any, unchecked: int = 0) -> Any:
        """Make a pure step on real objects. All but the first `unchecked` values must be inert."""
        if self._is_relaid and getattr(function, "__name__", "") in purity.DEPEND_ON_LAYOUT:
            raise NoFastPath("it sums rows that are not contiguous")
        count = self.count if any(map(varies, values)) else 1
        columns = [list(rows_of(value, count)) for value in values]
        for value, column in zip(values[unchecked:], columns[unchecked:], strict=True):
            if not purity.are_inert(column if varies(value) else column[:1]):
                raise NoFastPath(
                    f"it uses a {type(column[0]).__name__}, which may run code of its own"
                )
        if not any(map(varies, values)):
            return function(*values)
        for value in values:  # each row gets a copy of a container, which must not change later
            self.own_containers.pop(id(value), None)
        is_copy = any(
            getattr(leaf, "is_copy", False) for value in values for leaf in leaves_of(value)
        )
        items = list(map(function, *columns))
        # A view of a stack's row may share memory with what the user takes for a copy of that row.
        if any(isinstance(value, Stack) and value.row_shape for value in values):
            is_copy |= isinstance(items[0], np.ndarray | torch.Tensor) and _is_view(items[0])
        return Each(items, is_copy)

    def truth(self, value: Any) -> bool:
        """Return a condition's value, which must be the same for all rows."""
        return unanimous(self.truths(value))

    def truths(self, value: Any) -> bool | Each:
        """Return a condition's value: one for each row if they differ."""
        if type(value) in (list, tuple, dict) or value is None:
            return bool(value)
        if not isinstance(value, Varying) and not purity.is_inert(value):
            if hasattr(type(value), "__bool__") or (
                hasattr(type(value), "__len__") and type(value) is not torch.nn.Sequential
            ):
                raise NoFastPath(f"it tests a {type(value).__name__}")
            return bool(value)
        found = self.row_by_row(bool, value)
        if isinstance(found, Each) and len(set(found.items)) > 1:
            return found
        return bool(found.items[0] if isinstance(found, Each) else found)

    def binary(self, function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        left, right = _resolved(left), _resolved(right)
        if function is operator.add and type(left) is type(right) and type(left) in (tuple, list):
            return left + right
        return array_rules.arithmetic(function, left, right) or self.row_by_row(
            function, left, right
        )

    def item(self, owner: Any, key: Any) -> Any:
        """`owner[key]`."""
        owner, key = _resolved(owner), _resolved(key)
        if isinstance(owner, _FRAME_PARTS) or frames.is_frame(owner):
            self._gain("rows of a frame", relaid=True)
            return frames.item_of(owner, key)
        if is_h5py(owner, "File", "Group") and type(key) is str:
            return owner[key]
        if is_h5py(owner, "Dataset"):
            self._gain("rows of HDF5")
            return self._readers.hdf5.read(owner, key)
        if type(owner) in (list, tuple, dict) and not varies(key) and purity.is_inert(key):
            return owner[key]
        if varies(key) and (found := array_rules.gathered(owner, key)):
            self._gain("rows of an array", relaid=not found[1])
            return found[0]
        if isinstance(owner, Stack) and (part := array_rules.sliced(owner, key)):
            return part
        if not isinstance(owner, Varying) and not purity.can_be_indexed(owner):
            return self._follow(self._special_method(owner, "__getitem__"), [key], {})
        if isinstance(owner, Each) and not set(map(type, owner.items)) <= _INDEXABLE:
            if not all(map(purity.can_be_indexed, owner.items)):
                raise NoFastPath(f"it indexes a {type(owner.items[0]).__name__}")
        if (
            type(owner) in (list, tuple)
            and not varies(owner)
            and (rows := as_indices(key)) is not None
        ):
            return Each(list(map(owner.__getitem__, rows.tolist())))
        return self.row_by_row(operator.getitem, owner, key, unchecked=1)

    def attribute(self, owner: Any, name: str) -> Any:
        owner = _resolved(owner)
        if name.startswith("__") and not name.endswith("__"):
            raise NoFastPath("it uses a private name")
        if isinstance(owner, _FRAME_ROWS) and name in frames.METHODS:
            return Method(owner, name)
        if isinstance(owner, _FRAME_ROWS) or frames.is_frame(owner):
            return frames.attribute_of(owner, name)
        if isinstance(owner, Pictures):
            return self.images.mode_of(owner) if name == "mode" else Method(owner, name)
        if is_h5py(owner, "Dataset") and name in ("shape", "dtype"):
            return getattr(owner, name)
        if isinstance(owner, Stack) and name == "T":
            return self._method(Method(owner, name), [], {})
        if (
            isinstance(owner, Varying)
            or type(owner) in (list, tuple, dict)
            or is_h5py(owner, "File")
            or (type(owner) is not type and purity.is_inert(owner))
        ):
            is_record = isinstance(owner, Each) and not purity.is_inert(owner.items[0])
            if name in purity.ATTRIBUTES and not is_record:
                return self.row_by_row(operator.attrgetter(name), owner)
            return Method(owner, name)
        return self._attribute_of_object(owner, name)

    def attribute_of_each(self, method: Method) -> Each:
        """Return a plain attribute of records, such as dataclasses or named tuples."""
        if not isinstance(method.owner, Each):
            raise NoFastPath(f"it uses the attribute {method.name}")
        return Each([self._attribute_of_object(item, method.name) for item in method.owner.items])

    def _attribute_of_object(self, owner: Any, name: str) -> Any:
        """Look up an attribute as Python does. Properties are interpreted, other code refused."""
        if isinstance(owner, types.ModuleType):
            return (
                vars(owner)[name]
                if name in vars(owner)
                else _refuse(f"it uses a module's lazy {name}")
            )
        kind = type(owner)
        if isinstance(owner, type):
            found = inspect.getattr_static(owner, name)
            is_plain = isinstance(
                found, types.FunctionType | staticmethod | classmethod
            ) or not hasattr(type(found), "__get__")
            return getattr(owner, name) if is_plain else _refuse(f"it uses {owner.__name__}.{name}")
        if isinstance(kind.__getattribute__, types.FunctionType):
            raise NoFastPath(f"{kind.__name__} has a __getattribute__")
        found = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), _MISSING)
        if type(found) is property:
            return self._follow(types.MethodType(found.fget, owner), [], {})  # type: ignore[arg-type]
        if not hasattr(type(found), "__set__") and kind.__dictoffset__ and name in vars(owner):
            return vars(owner)[name]
        is_plain = isinstance(
            found, types.FunctionType | staticmethod | classmethod | types.MemberDescriptorType
        )
        is_plain |= type(found) is _TUPLE_FIELD
        if found is _MISSING or not (is_plain or not hasattr(type(found), "__get__")):
            raise NoFastPath(f"{kind.__name__}.{name} is missing, or computed")
        return getattr(owner, name)

    def _special_method(self, owner: Any, name: str) -> Any:
        function = getattr(type(owner), name, None)
        if not isinstance(function, types.FunctionType):
            raise NoFastPath(f"it uses the {name} of a {type(owner).__name__}")
        return types.MethodType(function, owner)

    def call(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        if isinstance(function, Method):
            return self._method(function, args, keywords)
        if isinstance(function, Varying):
            raise NoFastPath("it calls something that differs between rows")
        if args and is_any(function, np.array, np.asarray):
            args = [self._as_array(args[0]), *args[1:]]
            if isinstance(args[0], frames.MixedValues):
                return frames.method_of(args[0], "astype", args[1:], keywords)
        if (transform := made_transform(function, args, keywords)) is not None:
            return transform
        if (images := self.images.function(function, args, keywords)) is not None:
            self._gain("images", relaid=True)
            return images
        if registry.is_from_library(function) and len(args) == 1 and not keywords:
            self._gain("transforms", relaid=True)
            return self.images.transformed(function, args[0])
        if (
            (function is torch.load or function is np.load)
            and len(args) == 1
            and varies(args)
            and purity.are_inert(list(keywords.values()))
        ):
            self._gain("saved arrays")
            return self._readers.saved.read(
                function, self.row_by_row(os.fspath, args[0]).items, keywords
            )
        if (found := self._builtin(function, args, keywords)) is not _MISSING:
            return found
        if purity.is_pure_call(function, len(args), keywords):
            return self._pure(function.__name__, function, args, keywords)
        if isinstance(function, types.FunctionType | types.MethodType):
            return self._follow(function, args, keywords)
        if isinstance(function, type | torch.nn.Module) or is_library(type(function).__module__):
            raise NoFastPath(f"it calls {registry.name_of(function)}")
        return self._follow(self._special_method(function, "__call__"), args, keywords)

    def _as_array(self, value: Any) -> Any:
        """Return what NumPy takes from a frame's row or a PIL image, and all else as it is."""
        if isinstance(value, frames.FrameRows):
            return self.attribute(value, "values")
        is_pil = isinstance(value, Pictures) and value.form.kind == "pil"
        return value.as_array() if is_pil else value

    def _builtin(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        """The calls that look at a container or an object as a whole, and not at what is in it."""
        first, is_container = (
            args[0] if args else None,
            bool(args) and type(args[0]) in (list, tuple, dict),
        )
        file_class: Any = getattr(sys.modules.get("h5py"), "File", _MISSING)
        if function is dict and not args:
            return self.built(dict(keywords))
        if (
            function is file_class
            and not varies(args)
            and purity.are_inert([*args, *keywords.values()])
        ):
            if [*args[1:], keywords.get("mode", "r")] in (["r"], ["r", "r"]):
                self.opened.append(function(*args, **keywords))
                return self.opened[-1]
        if keywords or not args:
            return _MISSING
        if function is len and (
            is_container
            or type(first) is np.ndarray
            or frames.is_frame(first)
            or is_h5py(first, "Dataset")
        ):
            return len(first)
        if function is len and not isinstance(first, Varying) and not purity.is_inert(first):
            return self._follow(self._special_method(first, "__len__"), [], {})
        if (
            is_any(function, list, tuple, dict)
            and is_container
            and len(args) == 1
            and (function is not dict or type(first) is dict)
        ):
            return self.built(function(first))
        if function is torch.is_tensor and isinstance(first, Stack):
            return first.kind in ("tensor", "image")
        if function is isinstance and isinstance(first, Stack) and purity.is_inert(args[1]):
            return isinstance(first.first(), args[1])
        return _MISSING

    def built(self, container: Any) -> Any:
        """Note a container that the function has built, and so may change."""
        self.own_containers[id(container)] = container
        return container

    def _method(self, method: Method, args: list[Any], keywords: dict[str, Any]) -> Any:
        owner, name = method.owner, method.name
        if isinstance(owner, Pictures):
            return self.images.method(owner, name, args, keywords)
        if isinstance(owner, (*_FRAME_ROWS, frames.MixedValues)):
            return frames.method_of(owner, name, args, keywords)
        if name == "append" and id(owner) in self.own_containers:
            return owner.append(*args)
        if name == "close" and any(owner is file for file in self.opened):
            return owner.close()
        if name == "T":
            return self._pure(name, operator.attrgetter(name), [owner], {})
        if type(owner) is dict and name in ("keys", "values", "items") and not args:
            return list(getattr(owner, name)())
        examples = (
            [owner.first()]
            if isinstance(owner, Stack)
            else rows_of(owner, self.count if varies(owner) else 1)
        )
        if not all(purity.is_pure_method(each, name, len(args), keywords) for each in examples):
            raise NoFastPath(f"it calls {type(examples[0]).__name__}.{name}")

        def call(each: Any, *args: Any, **keywords: Any) -> Any:
            return getattr(each, name)(*args, **keywords)

        call.__name__ = name
        return self._pure(name, call, [owner, *args], keywords, unchecked=1)

    def _pure(
        self,
        name: str,
        function: Callable[..., Any],
        args: list[Any],
        keywords: dict[str, Any],
        unchecked: int = 0,
    ) -> Any:
        args, names = list(map(_resolved, args)), list(keywords)
        others = [*args[1:], *keywords.values()]
        if args and isinstance(args[0], Stack) and not varies(others) and purity.are_inert(others):
            if found := array_rules.converted(
                name,
                lambda row: function(row, *args[1:], **keywords),
                args[0],
                others,
                self._is_relaid,
            ):
                self._is_relaid |= not args[0].array.flags.c_contiguous
                return found

        def call(*values: Any) -> Any:
            found = function(
                *values[: len(args)], **dict(zip(names, values[len(args) :], strict=True))
            )
            return list(found) if is_any(function, zip, enumerate) else found

        call.__name__ = name
        return self.row_by_row(
            call if names or is_any(function, zip, enumerate) else function,
            *args,
            *keywords.values(),
            unchecked=unchecked,
        )

    def _gain(self, name: str, relaid: bool = False) -> None:
        self.gains.add(name)
        self._is_relaid |= relaid


def unanimous(truth: bool | Each) -> bool:
    """Return what `Semantics.truths` gave, if that is one value for all rows."""
    if isinstance(truth, Each):
        raise NoFastPath("a condition differs between the rows of a batch")
    return truth


def _resolved(value: Any) -> Any:
    return value.resolved() if isinstance(value, Varying) else value


def _is_view(row: Any) -> bool:
    return bool(row._is_view() if isinstance(row, torch.Tensor) else row.base is not None)


def _refuse(reason: str) -> Any:
    raise NoFastPath(reason)
