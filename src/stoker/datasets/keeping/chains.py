"""Makes or skips the known calls of one row.

A chain starts at a reader, and goes on through known calls with small arguments. Each call's key
covers those before it. The calls of a row are recorded only if all values that left its chains were
kept, so that a skipped call hardly ever has to be made after all.
"""

import marshal
import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from stoker.datasets.keeping import handles, keys
from stoker.datasets.keeping.deferred import Container
from stoker.datasets.keeping.draws import generators_state
from stoker.datasets.keeping.known import Known, KnownFunctions
from stoker.datasets.keeping.packing import unpack
from stoker.datasets.keeping.shelf import key_of
from stoker.datasets.keeping.steps import Invoke, Record, Role, Step, record_of
from stoker.datasets.keeping.tokenizers import TokenizerKeys
from stoker.datasets.keeping.values import NOTHING, Ledger, Value, compute
from stoker.errors import NoFastPath
from stoker.storage.change_time import settled_version_of

_NOTABLY_SMALLER = 1.5


class Place(Protocol):
    """Where in the user's code a call is made."""

    @property
    def invoke(self) -> Invoke: ...

    def varies(self, known: Known, arguments: bytes) -> bool:
        """Note a call's small arguments, and return whether they have ever differed here."""


class Logged(NamedTuple):
    """A step of a row, in which a `Link` stands for each deferred argument."""

    key: bytes
    step: Step
    varies: bool


class Link(NamedTuple):
    key: bytes | None


Ready = dict[bytes, tuple[Record, Any]]  # records by key, each with its content or `NOTHING`


@dataclass(slots=True)
class Shared:
    """What the rows of an epoch have in common."""

    functions: KnownFunctions
    tokenizers: TokenizerKeys
    read_ahead: Callable[[str], Ready] = lambda path: {}


class Chains:
    """`call` raises `NoFastPath`, before it has done anything, for a call that joins no chain."""

    def __init__(self, shared: Shared, ledger: Ledger, expects_misses: bool) -> None:
        self._shared, self.ledger = shared, ledger
        self.private_draws = 0  # from generators that are not the global ones
        self.skipped = self.made = 0
        self.log: list[Logged] = []  # of the steps that were not on the shelf
        self.records: dict[bytes, Record] = {}  # likewise
        self.values: list[weakref.ref[Value]] = []
        self._ready: Ready = {}
        self._first_draws = self._draws() if expects_misses else None

    def _draws(self) -> object:
        return self.private_draws, generators_state()

    def call(self, place: Place, known: Known, args: tuple[Any, ...], keywords: Any) -> Any:
        """Return a known call's result, which may be deferred."""
        if len(args) > known.call.arguments:
            raise NoFastPath("it may work in place")
        step = Step(known, args, keywords, place.invoke, keys.current_settings())
        source, others = self._source_of(step)
        parents: list[Value] = []
        small = keys.describe(others, keywords, parents)
        if not source and not parents:
            raise NoFastPath("it works on nothing that was read")
        for parent in parents:
            self._check_parent(parent, known)
        uses_torch = any(parent.record.kind is torch.Tensor for parent in parents)
        # The order of a sum depends on the number of threads.
        settings = *step.settings, uses_torch and torch.get_num_threads()
        head = marshal.dumps((known.call.name, source, settings, small), 2)
        key = key_of(head, *[parent.key or b"" for parent in parents])

        if known.call.keeps != "remembered":
            return self._take(place, step, key, parents, small)
        name = id(parents[0]), args[1] if known.name == "__getitem__" else known.name
        if name not in (given := self.ledger.given):
            result = self._take(place, step, key, parents, small)
            if not parents[0].is_handed:
                given[name] = parents[0], step, key, result
            return result
        if given[name][2] != key:
            raise NoFastPath("the handle may give what it remembers in another form")
        return given[name][3]

    def _source_of(self, step: Step) -> tuple[Any, tuple[Any, ...]]:
        """Return what names the data that a step reads, if any, and its other arguments."""
        keeps, args = step.known.call.keeps, step.args
        if keeps == "text":
            return self._shared.tokenizers.key(args[0]), args[1:]
        if keeps != "file" or (args and type(args[0]) is Value):
            return None, args
        if step.known.name in ("open", "File") and handles.may_write(args, step.keywords):
            self.settle()
            raise NoFastPath("it opens a file for writing")
        if step.known.name == "File" and handles.hdf5_is_being_written():
            raise NoFastPath("an HDF5 file is open for writing")
        path = keys.path_of(args[0]) if args else None
        if path is None or (version := settled_version_of(path)) is None:
            raise NoFastPath("it reads something other than a file that is at rest")
        step.file = path, version
        self._ready.update(self._shared.read_ahead(path))
        return step.file, args[1:]

    def _check_parent(self, parent: Value, known: Known) -> None:
        if type(parent) is not Value or parent.key is None or not parent.is_private:
            raise NoFastPath("its argument is no longer in a chain")
        if parent.ledger is not self.ledger:
            raise NoFastPath("its argument is another row's")
        if parent.record.kind in handles.FILES and parent.has_successor:
            raise NoFastPath("the file has been read from")
        if known.call.module == "operator" and parent.record.role == Role.HANDLE:
            raise NoFastPath("it is an operator of a handle's")

    def _take(
        self, place: Place, step: Step, key: bytes, parents: list[Value], small: bytes
    ) -> Any:
        shelf = self.ledger.shelf
        if not self.ledger.is_check and all(parent.step is not None for parent in parents):
            if (ready := self._ready.pop(key, None)) is not None:
                self._note(key, step, place.varies(step.known, small), ready[0])
                return self._skip(place, step, key, parents, *ready)
            if shelf is not None and (record := shelf.record(key)) is not None:
                self.skipped += 1
                return self._skip(place, step, key, parents, record, NOTHING)
        return self._make(place, step, key, parents, place.varies(step.known, small))

    def _skip(
        self,
        place: Place,
        step: Step,
        key: bytes,
        parents: list[Value],
        record: Record,
        content: Any,
    ) -> Any:
        step.args, step.keywords = keys.snapshot(step.args), keys.snapshot(step.keywords)
        for parent in parents:
            kind = parent.record.kind
            if parent.record.role != Role.HANDLE or record.role == Role.HANDLE or kind is None:
                continue
            if kind in handles.FILES:
                rest = Step(step.known, step.args[1:], step.keywords, step.invoke, step.settings)
                parent.missed.append(partial(_read_from, rest))
            elif handles.is_image_file_class(kind) and not step.known.name.startswith("get_"):
                parent.missed.append(operator.methodcaller("load"))
        if record.role == Role.SMALL:
            content = unpack(record.small)
        result = self._result(place, step, key, parents, record, content, is_skipped=True)
        shelf = self.ledger.shelf
        is_recent = record.made_in_pass < 0 or (shelf and record.made_in_pass == shelf.passes)
        if is_recent and type(result) is Value and result.key == key:
            result.draws = self._draws()  # other rows may work on the same file in other ways
        return result

    def _make(
        self, place: Place, step: Step, key: bytes, parents: list[Value], varies: bool
    ) -> Any:
        """Make a call for real, unless its key may never come again."""
        selects = any(_selects_from(parent) for parent in parents)
        draws = None if selects and not varies else self._draws()
        has_drawn = varies and draws != self._first_draws
        if not selects:
            if has_drawn or (step.known.name != "copy" and any(x.draws != draws for x in parents)):
                raise NoFastPath("it follows a random draw")
        for parent in parents:
            if parent.record.made_in_pass >= 0:  # the chain branches here
                parent.keep()
        step.args, step.keywords = _unheld(step.args), _unheld(step.keywords)
        try:
            content = compute(step, Value.quickest_form, Value.concrete)
        except BaseException:
            for parent in parents:  # an image may have been loaded in part
                parent.spoil() if parent.computed is not NOTHING else None
            raise
        self.made += 1
        if (record := _record_or_hand_over(step, content, parents)) is None:
            return content
        if has_drawn and record.role == Role.FRESH and not _is_one_row(step.args[-1]):
            return content  # a random box of a large array
        self._note(key, step, varies, record)
        result = self._result(place, step, key, parents, record, content, is_skipped=False)
        if type(result) is Value and result.key == key and not _selects_from(result):
            result.draws = draws or self._draws()
        return result

    def _note(self, key: bytes, step: Step, varies: bool, record: Record) -> None:
        args = _linked(step.args)
        plain = Step(
            step.known, args, _linked(step.keywords), step.invoke, step.settings, step.file
        )
        self.log.append(Logged(key, plain, varies))
        self.ledger.has_kept |= record.role == Role.SMALL
        shelf = self.ledger.shelf
        if not self.ledger.is_check or shelf is None or (old := shelf.record(key)) is None:
            self.records[key] = record
        elif old[:3] != record[:3]:
            shelf.has_differed |= old.role != Role.SAME and record.role != Role.SAME
        elif record.small:
            shelf.check(old.small, unpack(record.small))

    def _result(
        self,
        place: Place,
        step: Step,
        key: bytes,
        parents: list[Value],
        record: Record,
        content: Any,
        is_skipped: bool,
    ) -> Any:
        if record.role == Role.SAME:
            return parents[record.base]
        for parent in parents:
            parent.has_successor |= record.role != Role.SMALL or parent.record.role == Role.HANDLE
        if record.role == Role.SMALL:
            return content
        value = Value(self.ledger, record, key, content)
        value.step = step if is_skipped else None
        self.values.append(weakref.ref(value))
        if record.base >= 0:
            value.depend_on(parents[record.base])
        elif step.known.call.keeps == "cheap" and len(parents) == 1:
            narrowest = parents[0].narrowest
            is_smaller = narrowest.record.size * _NOTABLY_SMALLER < record.size
            if is_smaller and narrowest.record.role == Role.FRESH:
                value.narrower = narrowest
        if record.role != Role.TUPLE:
            return value
        return Container(tuple(self._part(place, value, number) for number in range(record.size)))

    def _part(self, place: Place, whole: Value, number: int) -> Any:
        try:
            getitem = self._shared.functions.find(operator.getitem, "getitem")
            if getitem is not None:
                return self.call(_Fixed(place.invoke), getitem, (whole, number), {})
        except NoFastPath:
            pass
        return whole.real()[number]

    def settle(self) -> None:
        """Give the end of each chain its content, before something happens that could change it."""
        for value in [reference() for reference in self.values]:
            if value is not None and not value.has_successor and value.is_private:
                value.keep()
                value.content()

    def finish(self) -> bool:
        """End the row, and return whether the shelf has all that it needs."""
        ledger = self.ledger
        ledger.given.clear()  # which refers to values, as they do to the ledger
        if not self.records or ledger.shelf is None:
            return bool(self.skipped or ledger.has_kept)
        return ledger.has_kept and ledger.is_whole and ledger.shelf.publish(self.records)


@dataclass(frozen=True, slots=True)
class _Fixed:
    """A place for steps of Stoker's own, whose arguments follow from the chain."""

    invoke: Invoke

    def varies(self, known: Known, arguments: bytes) -> bool:
        return False


def fixed_place(invoke: Invoke) -> Place:
    return _Fixed(invoke)


def _selects_from(parent: Value) -> bool:
    """Whether a call on it picks from a file, which has only so many parts."""
    role, kind = parent.record.role, parent.record.kind or tuple
    return role >= Role.HANDLE and not handles.is_image_file_class(kind)


def _is_one_row(index: Any) -> bool:
    return isinstance(index, int | np.integer | str)


def _record_or_hand_over(step: Step, content: Any, parents: list[Value]) -> Record | None:
    """Return the record of a real call, or else give up on its arguments."""
    given = [*step.args, *step.keywords.values()]
    parts = content if type(content) is tuple else (content,)
    for argument in given[1:]:  # as in `np.clip(x, 0, 1, x)`
        if type(argument) is Value and any(part is argument.computed for part in parts):
            argument.spoil()
    try:
        if all(parent.is_private for parent in parents):
            arrays = [each for each in given if type(each) in (np.ndarray, torch.Tensor)]
            return record_of(content, [parent.computed for parent in parents], arrays)
    except NoFastPath:
        pass
    for parent in parents:
        parent.real()
    return None


def _read_from(rest: Step, file: Any) -> None:
    rest.invoke(rest.known.function, (file, *rest.args), rest.keywords)


def _unheld(value: Any) -> Any:
    return _mapped(value, lambda each: each)


def _linked(value: Any) -> Any:
    return _mapped(value, lambda each: Link(each.key))


def _mapped(value: Any, function: Callable[[Value], Any]) -> Any:
    """Return arguments in plain containers, with `function` of each value in them."""
    kind = type(value)
    if kind is Container:
        return _mapped(value.items, function)
    if kind is tuple or kind is list:
        return kind([_mapped(each, function) for each in value])
    if kind is dict:
        return {key: _mapped(each, function) for key, each in value.items()}
    return function(value) if kind is Value else value
