"""What rewritten code does at a call, an operator or an attribute.

Each method of a `Site` returns something to call without arguments: the user's own call with real
objects, a copy of the user's function, or what gives the result of a known call.
"""

import abc
import operator
import random
import sys
import threading
import time
import types
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker.datasets.keeping import handles, operators
from stoker.datasets.keeping.chains import Chains
from stoker.datasets.keeping.copies import Copies, Usage
from stoker.datasets.keeping.deferred import (
    DEFERRED_TYPES,
    Container,
    Method,
    any_deferred,
    real,
)
from stoker.datasets.keeping.known import NAMES, Known, KnownFunctions
from stoker.datasets.keeping.records import FRESH, HANDLE, fresh_record_of
from stoker.datasets.keeping.steps import Invoke, stand_in_for
from stoker.datasets.keeping.values import Items, Value
from stoker.errors import NoFastPath
from stoker.usercode.shipped import has_hooks
from stoker.usercode.source import SourceCode

Outcome = Callable[[], Any]

_FUNCTION, _METHOD, _BUILT_IN = types.FunctionType, types.MethodType, types.BuiltinFunctionType
_NAMED = {_BUILT_IN, type, np.ufunc, type(np.sum), type(torch.FloatTensor)}
_NAMED |= {abc.ABCMeta, type(torch.Tensor), type(np.random.RandomState.shuffle)}
_INDEXED_IN_C = {list, dict, tuple, str, np.ndarray, torch.Tensor, Value, Container}
_GENERATORS = {np.random.Generator, np.random.RandomState, random.Random}
_MODULE_CALL = torch.nn.Module.__call__, torch.nn.Module._call_impl
_INVOKE = (lambda function, args, keywords: function(*args, **keywords)).__code__
_PRICE_OF_SITE = 1.0  # microseconds
_BYTES_PER_MICROSECOND = {True: 300, False: 2500}  # that a stand-in saves: for an image, or floats


@dataclass(slots=True)
class Row:
    """What the sites need while one row is made. `timed` is the site that has the clock."""

    copies: Copies
    functions: KnownFunctions
    chains: Chains
    saved: float = 0.0  # roughly, in microseconds, by stand-ins and less the price of the sites
    is_timed: bool = False
    timed: "Site | None" = None
    since: float = 0.0

    def pass_clock(self, site: "Site | None", is_left: bool = True) -> None:
        now = time.perf_counter()
        if (last := self.timed) is not None:
            last.seconds[is_left] += now - self.since
        self.timed, self.since = site, now


class _Current(threading.local):
    row: Row = None  # type: ignore[assignment]


current = _Current()


class Site:
    """One place in a copy. `seconds` has its timed rows' share in known calls, and in the rest."""

    __slots__ = (
        *("_invoke", "_usage", "idle", "line", "names", "seconds"),
        *("source", "uses"),
    )

    def __init__(self, source: SourceCode, line: int, usage: Usage) -> None:
        self.source, self.line, self._usage = source, line, usage
        self.uses = self.idle = 0
        self.seconds = [0.0, 0.0]
        self.names: dict[str, str] = {}  # the known calls made here, and what became of each
        self._invoke: Invoke | None = None

    @property
    def invoke(self) -> Invoke:
        """Calls from a frame like the user's, which warnings and tracebacks then name."""
        if self._invoke is None:
            code, frame = self.source.code, sys._getframe()
            while frame.f_back is not None and frame.f_code.co_filename != code.co_filename:
                frame = frame.f_back
            like = _INVOKE.replace(co_filename=code.co_filename, co_firstlineno=self.line)
            self._invoke = types.FunctionType(like, frame.f_globals)
        return self._invoke

    def _count(self, is_of_use: bool) -> None:
        if is_of_use:
            self.uses += 1
            self._usage.uses += 1
        else:
            self.idle += 1
            self._usage.idle += 1

    def call(self, function: Any, /, *args: Any, **keywords: Any) -> Outcome:
        row = current.row
        row.saved -= _PRICE_OF_SITE
        if row.is_timed:
            row.pass_clock(self)
        if type(function) is Method:
            self._count(True)
            return self._call_method(row, function.owner, function.name, args, keywords)
        has_deferred = any_deferred(args) or (bool(keywords) and any_deferred(keywords.values()))
        inner, bound = unwrapped(function)
        kind = type(inner)
        if kind is _FUNCTION or kind in _NAMED:
            name = inner.__name__
            known = row.functions.find(inner, name) if name in NAMES else None
            if known is not None:
                if found := self._call_known(row, known, bound + args, keywords, has_deferred):
                    self._count(True)
                    return found
            elif kind is _FUNCTION and (copy := row.copies.find(inner)) is not None:
                if (has_deferred or copy.is_of_use) and (rewritten := copy.of(inner, row.is_timed)):
                    self._count(has_deferred or copy.usage.uses > 0)
                    return partial(rewritten, *bound, *args, **keywords)
            elif has_deferred and not keywords and (found := _look_at(inner, args)):
                self._count(True)
                return found
            owner = bound[0] if bound else inner.__self__ if kind is _BUILT_IN else None
            if type(owner) in _GENERATORS and owner is not _PYTHONS and owner is not _NUMPYS:
                row.chains.private_draws += 1
                self.uses += 1
        self._count(has_deferred)
        if has_deferred:
            return _with_real(function, args, keywords)
        return _bind(function, args, keywords)

    def _call_known(
        self, row: Row, known: Known, args: tuple[Any, ...], keywords: Any, has_deferred: bool
    ) -> Outcome | None:
        """Return None if it is to be called like any other."""
        keeps = known.call.keeps
        if keeps == "barrier":
            row.chains.settle()
            self._count(True)
            return None
        try:
            if keeps in ("file", "text") or (has_deferred and keeps):
                result = row.chains.call(self, self.invoke, known, args, keywords)
                return self._note(row, known, "kept" * row.chains.was_costly, result)
        except NoFastPath as reason:
            if keeps in ("file", "text"):
                self.names[known.name] = f"not kept, since {reason}"
                self._count(True)  # it may be in a later epoch
        try:
            if args and (known.stand_in or type(args[0]) is Value):
                return self._note(row, known, "", self._after_chain(row, known, args, keywords))
        except NoFastPath:
            pass
        try:
            if known.idiom is not None:
                quicker, saved = known.idiom(known.function, *map(real, args), **keywords)
                self.names[known.name] = "quicker"
                row.saved += saved
                return quicker
        except (NoFastPath, TypeError):
            pass
        return None

    def _note(self, row: Row, known: Known, outcome: str, result: Any) -> Outcome:
        if outcome:
            self.names[known.name] = outcome
        if row.is_timed:
            row.pass_clock(self, is_left=False)
        return lambda: result

    def _after_chain(self, row: Row, known: Known, args: tuple[Any, ...], keywords: Any) -> Any:
        """Make a call on an image that has no key, by its stand-in or from the kept pixels."""
        given, others = args[0], tuple(map(real, args[1:]))
        keywords = {name: real(value) for name, value in keywords.items()}
        first = real(given) if type(given) is not Value or not given.is_private else given
        if type(first) is Value and first.record.role == HANDLE:
            if _may_not_load(known, first, [*others, *keywords.values()]):
                raise NoFastPath
            first = self._loaded(row, known, first)
        if type(first) is Value and known.stand_in is not None and first.record.role == FRESH:
            first.keep()
        try:
            if known.stand_in is None:
                raise NoFastPath
            form = first.quickest_form() if type(first) is Value else first
            result = stand_in_for(known, form, others, keywords)
        except NoFastPath:
            if type(first) is not Value or first is given:
                raise
            try:
                result = self.invoke(known.function, (form := first.real(), *others), keywords)
            except Exception:  # which is to come from the opened image itself
                raise NoFastPath from None
            return given if result is form else result
        self.names[known.name] = "quicker"
        if result is form or (record := fresh_record_of(result)) is None:
            return given if result is form else result
        row.saved += record.size / _BYTES_PER_MICROSECOND[record.kind is Image.Image] - 5
        return row.chains.new_value(record, None, result)

    def _loaded(self, row: Row, known: Known, handle: Value) -> Any:
        """Return a plain copy of an opened image, which can be kept, and will do for this call."""
        copy = row.functions.member(Image.Image, "copy")
        is_image = handles.is_image_file_class(handle.record.kind)
        if copy is None or not is_image or known.name.startswith(("exif_", "get_")):
            raise NoFastPath
        return row.chains.call(self, self.invoke, copy, (handle,), {})

    def _call_method(
        self, row: Row, owner: Any, name: str, args: tuple[Any, ...], keywords: Any
    ) -> Outcome:
        if type(owner) is Container:
            if name == "append" and type(owner.items) is list and not owner.is_real:
                return partial(owner.items.append, *args, **keywords)
        elif type(owner) is Value and owner.is_private:
            known = row.functions.member(owner.record.kind, name)
            if known:
                if found := self._call_known(row, known, (owner, *args), keywords, True):
                    return found
            elif name == "close" and not args and not keywords and _can_close(owner):
                return partial(owner.close, operator.methodcaller("close"))
            elif name == "items" and not args and "<keys>" in owner.record.facts:
                return partial(Items, owner, lambda key: self.operate("getitem", owner, key)())
        return self.call(getattr(real(owner), name), *args, **keywords)

    def operate(self, name: str, /, *operands: Any) -> Outcome:
        """An operator, by its name in the module `operator`."""
        row, function, first = current.row, getattr(operator, name), operands[0]
        row.saved -= _PRICE_OF_SITE
        if row.is_timed:
            row.pass_clock(self)
        if name == "getitem" and type(first) not in _INDEXED_IN_C:
            # Such as a Dataset within a Dataset
            inner = _special_method(type(first), "__getitem__")
            if type(inner) is _FUNCTION and row.copies.find(inner) is not None:
                return self.call(_METHOD(inner, first), operands[1])
        if DEFERRED_TYPES.isdisjoint(map(type, operands)):
            self._count(False)
            return operators.natively(name, operands)
        self._count(True)
        if type(first) is Container:
            if name == "getitem" and type(operands[1]) in (int, str):
                return partial(function, first.items, operands[1])
        if not operators.can_chain(name, operands):
            return operators.natively(name, operands)
        if type(first) is Value and first.record.role == HANDLE:
            known = row.functions.member(first.record.kind, f"__{name}__")
        else:
            known = row.functions.find(function, name)
        found = known and self._call_known(row, known, operands, {}, True)
        return found or operators.natively(name, operands)

    def attribute(self, name: str, owner: Any, /) -> Outcome:
        self._count(is_deferred := type(owner) in DEFERRED_TYPES)
        if is_deferred and type(owner) is Value and owner.is_private:
            row, (_, kind, facts, *_) = current.row, owner.record
            if name in facts:
                return partial(facts.__getitem__, name)
            known = row.functions.member(kind, name)
            if known and not callable(getattr(kind, name)):
                if found := self._call_known(row, known, (owner,), {}, True):
                    return found
        return partial(getattr, real(owner), name)

    def store(self, value: Any, owner: Any, key: Any, /) -> Outcome:
        """`owner[key] = value`."""
        self._count(type(value) in DEFERRED_TYPES)
        if type(owner) is Container and not owner.is_real and type(key) in (int, str):
            return partial(operator.setitem, owner.items, key, value)
        return partial(operator.setitem, real(owner), key, real(value))

    def container(self, items: Any, /) -> Any:
        """A new list or dict, to which deferred values may be added."""
        return Container(items)

    def context(self, manager: Any, /) -> Any:
        """What follows `with`."""
        self._count(True)
        if type(manager) is Value and manager.is_private and _can_close(manager):
            return _Closing(manager)
        manager = real(manager)
        if not all(hasattr(type(manager), name) for name in ("__enter__", "__exit__")):
            return manager
        return _Settling(manager, current.row.chains)


def run(row: Row, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Call a function of the user's through its copy, and return a real object."""
    outer, current.row = current.row, row
    try:
        inner, bound = unwrapped(function)
        copy = row.copies.find(inner) if type(inner) is _FUNCTION else None
        rewritten = (
            copy.of(inner, row.is_timed) if copy and (copy.is_of_use or row.is_timed) else None
        )
        if rewritten is None:
            return function(*args, **keywords)
        return real(rewritten(*bound, *args, **keywords))
    finally:
        row.pass_clock(None)
        current.row = outer


_PYTHONS, _NUMPYS = random.random.__self__, np.random.random.__self__  # type: ignore[attr-defined]


@dataclass(frozen=True, slots=True)
class _Closing:
    handle: Value

    def __enter__(self) -> Value:
        return self.handle

    def __exit__(self, *_: object) -> None:
        leave = operator.methodcaller("__exit__", None, None, None)
        if self.handle.is_handed:
            leave(self.handle.real())
        else:
            self.handle.close(leave)


@dataclass(frozen=True, slots=True)
class _Settling:
    """Any other context manager, which may change the libraries' settings, or the folder."""

    manager: Any
    chains: Chains

    def __enter__(self) -> Any:
        self.chains.settle()
        return type(self.manager).__enter__(self.manager)

    def __exit__(self, *error: object) -> Any:
        try:
            self.chains.settle()
        finally:
            is_handled = type(self.manager).__exit__(self.manager, *error)
        return is_handled


def _may_not_load(known: Known, image: Value, options: list[Any]) -> bool:
    """Whether torchvision may return an opened image as it is: at its own size, or if grey."""
    if known.name == "adjust_hue":
        return bool(image.record.facts.get("mode") != "RGB")
    is_resize = known.call.name == "torchvision.transforms.functional:resize"
    return is_resize and _has_a_side_of(image, options)


def _has_a_side_of(image: Value, options: list[Any]) -> bool:
    numbers = [x for each in options for x in (each if type(each) in (list, tuple) else [each])]
    return any(isinstance(x, Real) and x in image.record.facts.get("size", ()) for x in numbers)


def _can_close(value: Value) -> bool:
    return value.base is None and handles.can_close(value.record.kind)


def unwrapped(function: Any) -> tuple[Any, tuple[Any, ...]]:
    """Return the function that a call ends in, and the arguments that it is bound to."""
    kind = type(function)
    if kind is _METHOD:
        return function.__func__, (function.__self__,)
    if kind is _FUNCTION or kind in _NAMED:
        return function, ()
    if kind is partial and not function.keywords:
        inner, bound = unwrapped(function.func)
        return inner, bound + function.args
    call = _special_method(kind, "__call__")
    if call is _MODULE_CALL[0]:
        is_usual = kind._call_impl is _MODULE_CALL[1] and not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        if is_usual and not _is_hooked(function):
            return unwrapped(function.forward)
    return (call, (function,)) if type(call) is _FUNCTION else (function, ())


def _special_method(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return None


def _is_hooked(module: Any) -> bool:
    attributes = vars(module)
    if "_forward_hooks" not in attributes:  # its `__init__` has not called the parent's
        return True
    others = ("_backward_hooks", "_backward_pre_hooks", "_compiled_call_impl")
    return has_hooks(module) or any(map(attributes.get, others))


def _look_at(function: Any, args: tuple[Any, ...]) -> Outcome | None:
    """`len` and `isinstance`, which need no content."""
    first = args[0]
    if type(first) is Container and function is len:
        return partial(len, first.items, *map(real, args[1:]))
    if type(first) is not Value or not first.is_private:
        return None
    if function is len and len(args) == 1 and first.record.role != HANDLE:
        shape = first.record.facts.get("shape")
        return partial(operator.getitem, shape, 0) if shape else None
    if function is isinstance and len(args) == 2:
        classes = wanted if type(wanted := real(args[1])) is tuple else (wanted,)
        if all(type(each) in (type, type(torch.Tensor)) for each in classes):
            return partial(issubclass, first.record.kind, wanted)
    return None


def _with_real(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Outcome:
    return _bind(function, tuple(map(real, args)), {k: real(v) for k, v in keywords.items()})


def _bind(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Outcome:
    """`partial` alone would refuse what cannot be called, in other words than Python's."""
    if callable(function):
        return partial(function, *args, **keywords)
    return partial(operator.call, function)
