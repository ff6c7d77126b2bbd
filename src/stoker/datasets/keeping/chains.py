"""Makes or skips the known calls of one row.

A chain starts at a reader, and goes on through known calls with small arguments. Each call's key
covers those before it. The calls of a row are recorded only if all values that left its chains were
kept, so that a skipped call hardly ever has to be made after all.
"""

import marshal
import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from stoker.datasets.keeping import handles, keys
from stoker.datasets.keeping.deferred import Container, mapped
from stoker.datasets.keeping.known import Known, KnownFunctions
from stoker.datasets.keeping.packing import unpack
from stoker.datasets.keeping.rasters import concrete
from stoker.datasets.keeping.records import (
    FRESH,
    HANDLE,
    SAME,
    SMALL,
    TUPLE,
    Record,
    record_of,
)
from stoker.datasets.keeping.shelf import Records, key_of
from stoker.datasets.keeping.steps import Invoke, Step
from stoker.datasets.keeping.tokenizers import TokenizerKeys
from stoker.datasets.keeping.values import NOTHING, Ledger, Value, compute
from stoker.errors import NoFastPath
from stoker.storage.change_time import settled_version_of

_NOTABLY_SMALLER = 1.5
# On an opened image, these give the same whatever has been drawn since.
_WITHOUT_OPTIONS = ("copy", "get_dimensions", "get_image_num_channels", "get_image_size")
_LOAD = operator.methodcaller("load")


class Place(Protocol):
    """Where in the user's code a call is made."""

    @property
    def invoke(self) -> Invoke: ...

    def varies(self, known: Known, arguments: bytes) -> bool:
        """Note a call's small arguments, and return whether they have ever differed here."""


@dataclass(frozen=True, slots=True)
class FixedPlace:
    """The place of a step of Stoker's own, whose arguments follow from the chain."""

    invoke: Invoke

    def varies(self, known: Known, arguments: bytes) -> bool:
        return False


class Link(NamedTuple):
    """Stands for a deferred argument in a log."""

    key: bytes | None


class Logged(NamedTuple):
    key: bytes
    step: Step
    varies: bool
    size: int


Ready = dict[bytes, tuple[Record, Any]]  # records by key, each with its content or `NOTHING`


@dataclass(slots=True)
class Shared:
    """What the rows of an epoch have in common."""

    functions: KnownFunctions
    tokenizers: TokenizerKeys
    take_ready: Callable[[str], Ready] | None = None  # what has been read ahead from a path


class Chains:
    """`call` raises `NoFastPath`, before it has done anything, for a call that joins no chain.

    `generators` gives their state. Without it, the row is taken to draw nothing from them.
    """

    def __init__(
        self, shared: Shared, ledger: Ledger, generators: Callable[[], object] | None = None
    ) -> None:
        self._shared, self.ledger, self._generators = shared, ledger, generators
        self.private_draws = 0  # from generators that are not the global ones
        self.has_found = self.has_missed = False
        self.log: list[Logged] | None = None  # of the steps that were not on the shelf, if wanted
        self.new: dict[bytes, Records] = {}  # their records, by the first key of each run of them
        self._first_keys: dict[bytes | None, bytes] = {}
        self._found: Records = {}
        self._recent: set[bytes] = set()  # the keys among those that this pass has recorded
        self._ready: Ready = {}
        self._values: list[weakref.ref[Value]] = []
        self._first_draws = self._draws()

    def _draws(self) -> object:
        return self.private_draws, self._generators and self._generators()

    def call(self, place: Place, known: Known, args: tuple[Any, ...], keywords: Any) -> Any:
        """Return a known call's result, which may be deferred."""
        if len(args) > known.call.arguments:
            raise NoFastPath("it may work in place")
        step = Step(known, args, keywords, place.invoke, keys.current_settings())
        keeps, parents = known.call.keeps, list[Value]()
        reads = keeps == "text" or (keeps == "file" and not (args and type(args[0]) is Value))
        source = self._source_of(step) if reads else b""
        small = keys.describe(args[reads:], keywords, parents)
        if not reads and not parents:
            raise NoFastPath("it works on nothing that was read")
        for parent in parents:
            source += self._key_of_parent(parent, known)
        key = key_of(marshal.dumps((known.call.name, step.settings.key, source, small), 2))
        if keeps != "remembered":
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

    def _source_of(self, step: Step) -> bytes:
        """Return what names the data that a step reads."""
        name, args = step.known.name, step.args
        if step.known.call.keeps == "text":
            return self._shared.tokenizers.key(args[0])
        if step.known.call.name in handles.OPENERS and handles.may_write(args, step.keywords):
            self.settle()
            raise NoFastPath("it opens a file for writing")
        if name == "File" and handles.hdf5_is_being_written():
            raise NoFastPath("an HDF5 file is open for writing")
        path = keys.path_of(args[0]) if args else None
        if path is None or (version := settled_version_of(path)) is None:
            raise NoFastPath("it reads something other than a file that is at rest")
        step.file = path, version
        if self._shared.take_ready is not None:
            self._ready.update(self._shared.take_ready(path))
        return marshal.dumps(step.file, 2)

    def _key_of_parent(self, parent: Value, known: Known) -> bytes:
        if type(parent) is not Value or parent.key is None or not parent.is_private:
            raise NoFastPath("its argument is no longer in a chain")
        role, kind = parent.record[:2]
        if kind in handles.FILES and parent.has_successor:
            raise NoFastPath("the file has been read from")
        if role == HANDLE and known.call.name.startswith("operator:"):
            raise NoFastPath("it is an operator of a handle's")
        # The order of a sum depends on the number of threads.
        return parent.key + b"%d;" % torch.get_num_threads() if kind is torch.Tensor else parent.key

    def _take(
        self, place: Place, step: Step, key: bytes, parents: list[Value], small: bytes
    ) -> Any:
        if self.ledger.is_check or not all(parent.step for parent in parents):
            return self._make(place, step, key, parents, place.varies(step.known, small))
        if self._ready and (ready := self._ready.pop(key, None)):
            self._note(key, step, parents, place.varies(step.known, small), ready[0])
            result = self._skip(step, key, parents, *ready)
            can_grow = ready[1] is not NOTHING or ready[0].role != FRESH
        elif (record := self._record(key)) is not None:
            self.has_found = True
            result = self._skip(step, key, parents, record, NOTHING)
            # Other rows may work on the same file in other ways. But if an earlier pass has not
            # made the next call, its arguments may well be new each time.
            can_grow = key in self._recent
        else:
            return self._make(place, step, key, parents, place.varies(step.known, small))
        if can_grow and type(result) is Value and result.key == key and not _selects(result):
            result.draws = self._draws()
        return result

    def _record(self, key: bytes) -> Record | None:
        if key not in self._found:
            shelf = self.ledger.shelf
            if shelf is None or (found := shelf.records(key)) is None:
                return None
            self._found.update(found[1])
            if found[0] == shelf.passes:
                self._recent.update(found[1])
        return Record._make(self._found[key])

    def _skip(
        self, step: Step, key: bytes, parents: list[Value], record: Record, content: Any
    ) -> Any:
        step.args = keys.snapshot(step.args)
        step.keywords = step.keywords and keys.snapshot(step.keywords)
        for parent in parents:
            if parent.record.role == HANDLE and record.role not in (HANDLE, SAME):
                _note_missed(step, parent)
        if record.role == SMALL:
            content = unpack(record.small)
        return self._result(step, key, parents, record, content, is_skipped=True)

    def _make(
        self, place: Place, step: Step, key: bytes, parents: list[Value], varies: bool
    ) -> Any:
        """Make a call for real, unless its key may never come again."""
        selects = bool(parents) and _selects(parents[0])
        draws = None if selects and not varies else self._draws()
        has_drawn = varies and draws != self._first_draws
        is_of_handle = bool(parents) and parents[0].record.role == HANDLE
        if not selects and not (is_of_handle and step.known.name in _WITHOUT_OPTIONS):
            if has_drawn or any(parent.draws != draws for parent in parents):
                raise NoFastPath("it follows a random draw")
        for parent in parents:
            if parent.key in self._recent:  # the chain branches here
                parent.keep()
        content, record = _make_for_real(step, parents)
        self.has_missed = True
        if record is None:
            return content
        if has_drawn and record.role == FRESH and not isinstance(step.args[-1], int | np.integer):
            return content  # a random box of a large array
        self._note(key, step, parents, varies, record)
        result = self._result(step, key, parents, record, content, is_skipped=False)
        if type(result) is Value and result.key == key and not _selects(result):
            result.draws = draws or self._draws()
        return result

    def _note(
        self, key: bytes, step: Step, parents: list[Value], varies: bool, new: Record
    ) -> None:
        """Note a step that was not on the shelf, or is being checked against it."""
        ledger, self.has_missed = self.ledger, True
        if self.log is not None:
            args, keywords = mapped((step.args, step.keywords), lambda value: Link(value.key))
            self.log.append(
                Logged(key, replace(step, args=args, keywords=keywords), varies, new.size)
            )
        ledger.has_kept |= new.role == SMALL
        if not ledger.is_check or ledger.shelf is None or (old := self._record(key)) is None:
            first = self._first_keys.get(parents[-1].key, key) if parents else key
            self._first_keys[key] = first
            self.new.setdefault(first, {})[key] = tuple(new)
        elif old[:3] != new[:3]:
            ledger.shelf.has_differed = True
        elif new.role == SMALL:
            ledger.shelf.check(old.small, unpack(new.small))

    def _result(
        self,
        step: Step,
        key: bytes,
        parents: list[Value],
        record: Record,
        content: Any,
        is_skipped: bool,
    ) -> Any:
        if (role := record.role) == SAME:
            return parents[record.base]
        for parent in parents:
            parent.has_successor |= role != SMALL or parent.record.role == HANDLE
        if role == SMALL:
            return content
        value = Value(self.ledger, record, key, content, step if is_skipped else None)
        self._values.append(weakref.ref(value))
        if record.base >= 0:
            value.depend_on(parents[record.base])
        elif step.known.call.keeps == "cheap" and len(parents) == 1:
            narrowest = parents[0].narrowest
            is_smaller = narrowest.record.size * _NOTABLY_SMALLER < record.size
            if is_smaller and narrowest.record.role == FRESH:
                value.narrower = narrowest
        if role != TUPLE:
            return value
        return Container(tuple(self._part(step, value, number) for number in range(record.size)))

    def _part(self, step: Step, whole: Value, number: int) -> Any:
        try:
            if getitem := self._shared.functions.find(operator.getitem, "getitem"):
                return self.call(FixedPlace(step.invoke), getitem, (whole, number), {})
        except NoFastPath:
            pass
        return whole.real()[number]

    def settle(self) -> None:
        """Give the end of each chain its content, before something happens that could change it."""
        for value in [reference() for reference in self._values]:
            if value is not None and not value.has_successor and value.is_private:
                value.keep()
                value.content()

    def finish(self) -> bool:
        """Record the row's new calls, and return whether the shelf now has all that it needs."""
        ledger, shelf = self.ledger, self.ledger.shelf
        if not self.new or shelf is None:
            return self.has_found or ledger.has_kept
        is_whole = ledger.has_kept and ledger.is_whole
        return is_whole and all([shelf.publish(*each) for each in self.new.items()])  # noqa: C419


def _selects(value: Value) -> bool:
    """Whether calls on it pick from a file, which has only so many parts."""
    role, kind = value.record[:2]
    return role == TUPLE or (role == HANDLE and not handles.is_image_file_class(kind))


def _note_missed(step: Step, handle: Value) -> None:
    """Note what a skipped call would have done to a handle, in case that is opened after all."""
    if handle.record.kind in handles.FILES:
        handle.missed.append(partial(_read_from, replace(step, args=step.args[1:])))
    elif handles.is_image_file_class(handle.record.kind) and not step.known.name.startswith("get_"):
        handle.missed.append(_LOAD)


def _read_from(rest: Step, file: Any) -> None:
    rest.invoke(rest.known.function, (file, *rest.args), rest.keywords)


def _make_for_real(step: Step, parents: list[Value]) -> tuple[Any, Record | None]:
    """Return a step's result and its record. If it can have none, its arguments are handed over."""
    try:
        content = compute(step, Value.quickest_form, Value.concrete)
    except BaseException:
        for parent in parents:  # an image may have been loaded in part
            if parent.computed is not NOTHING:
                parent.spoil()
        raise
    arrays = []
    for argument in (*step.args[1:], *step.keywords.values()):
        if type(argument) in (np.ndarray, torch.Tensor):
            arrays.append(argument)
        elif type(argument) is Value and content is argument.computed:  # as `np.clip(x, 0, 1, x)`
            argument.spoil()
    try:
        if all(parent.is_private for parent in parents):
            arrays += [each for each in step.args[:1] if type(each) in (np.ndarray, torch.Tensor)]
            return content, record_of(content, [parent.computed for parent in parents], arrays)
    except NoFastPath:
        pass
    for parent in parents:
        parent.real()
    return concrete(content), None
