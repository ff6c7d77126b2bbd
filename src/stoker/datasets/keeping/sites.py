"""What rewritten code does at a call, an operator or an attribute.

Each method of a `Site` returns something to call without arguments: the user's own call with real
objects, a copy of the user's function, or what gives the result of a known call.
"""

import operator
import random
import sys
import threading
import time
import types
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from stoker.datasets.keeping import contexts, operators
from stoker.datasets.keeping.after_chain import AfterChain
from stoker.datasets.keeping.callables import NAMED_TYPES, special_method, unwrapped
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
from stoker.datasets.keeping.records import HANDLE
from stoker.datasets.keeping.steps import Invoke
from stoker.datasets.keeping.values import Items, Value
from stoker.errors import NoFastPath
from stoker.usercode.source import SourceCode

Outcome = Callable[[], Any]

_FUNCTION, _METHOD, _BUILT_IN = types.FunctionType, types.MethodType, types.BuiltinFunctionType
_INDEXED_IN_C = {list, dict, tuple, str, np.ndarray, torch.Tensor, Value, Container}
_GENERATORS = {np.random.Generator, np.random.RandomState, random.Random}
_PYTHONS, _NUMPYS = random.random.__self__, np.random.random.__self__  # type: ignore[attr-defined]
_INVOKE = (lambda function, args, keywords: function(*args, **keywords)).__code__
_LONG = 64  # a list of more items is one of numbers or words
_MOST_CALLS = 1024  # of copies in a row. Each uses the C stack, which a recursion could overflow.
_PRICE_OF_SITE = 1.0  # microseconds


@dataclass(slots=True)
class Row:
    """What the sites need while one row is made. `timed` is the site that has the clock."""

    copies: Copies
    functions: KnownFunctions
    chains: Chains
    saved: float = 0.0  # roughly, in microseconds, by stand-ins and less the price of the sites
    calls: int = 0  # of copies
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

    __slots__ = ("_invoke", "_usage", "idle", "line", "names", "seconds", "source", "uses")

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
            is_long = type(function.owner) is Container and len(function.owner.items) > _LONG
            self._count(not is_long or any_deferred(args))
            return self._call_method(row, function.owner, function.name, args, keywords)
        has_deferred = any_deferred(args) or (bool(keywords) and any_deferred(keywords.values()))
        inner, bound = unwrapped(function)
        kind = type(inner)
        if kind is _FUNCTION or kind in NAMED_TYPES:
            name = inner.__name__
            known = row.functions.find(inner, name) if name in NAMES else None
            if known is not None:
                if found := self._call_known(row, known, bound + args, keywords, has_deferred):
                    self._count(True)
                    return found
            elif kind is _FUNCTION and (copy := row.copies.find(inner)) is not None:
                is_wanted = (has_deferred or copy.is_of_use) and row.calls < _MOST_CALLS
                if is_wanted and (rewritten := copy.of(inner, row.is_timed)):
                    row.calls += 1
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
                call = AfterChain(known, self, self.invoke, row.chains, row.functions)
                result, saved = call.make(args, keywords)
                row.saved += saved
                return self._note(row, known, "quicker" * (saved != 0), result)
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
            elif name == "close" and not args and not keywords and contexts.can_close(owner):
                return partial(owner.close, operator.methodcaller("close"))
            elif name == "items" and not args and "<keys>" in owner.record.facts:
                return partial(Items, owner, partial(self._item, row, owner))
        return self.call(getattr(real(owner), name), *args, **keywords)

    def _item(self, row: Row, owner: Value, key: str) -> Any:
        """A generator may ask for it after its row."""
        return self.operate("getitem", owner, key)() if current.row is row else owner.real()[key]

    def operate(self, name: str, /, *operands: Any) -> Outcome:
        """An operator, by its name in the module `operator`."""
        row, function, first = current.row, getattr(operator, name), operands[0]
        row.saved -= _PRICE_OF_SITE
        if row.is_timed:
            row.pass_clock(self)
        if name == "getitem" and type(first) not in _INDEXED_IN_C:
            # Such as a Dataset within a Dataset
            inner = special_method(type(first), "__getitem__")
            if type(inner) is _FUNCTION and row.copies.find(inner) is not None:
                return self.call(_METHOD(inner, first), operands[1])
        if DEFERRED_TYPES.isdisjoint(map(type, operands)):
            self._count(False)
            return operators.natively(name, operands)
        self._count(True)
        if type(first) is Container and name == "getitem" and type(operands[1]) in (int, str):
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
        return contexts.manager_for(manager, current.row.chains)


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
