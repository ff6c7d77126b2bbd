"""Makes or skips the known calls of one row.

A chain starts at a reader, and goes on through known calls with small arguments. Each call's key
covers those before it.
"""

import marshal
import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.datasets.keeping import handles, keys, worth
from stoker.datasets.keeping.deferred import Container, mapped
from stoker.datasets.keeping.journal import Journal, Ready
from stoker.datasets.keeping.known import Known, KnownFunctions
from stoker.datasets.keeping.lineages import Lineage, generators_state
from stoker.datasets.keeping.packing import unpack
from stoker.datasets.keeping.rasters import concrete
from stoker.datasets.keeping.records import FRESH, HANDLE, SAME, SMALL, TUPLE, Record, record_of
from stoker.datasets.keeping.shelf import Shelf, key_of
from stoker.datasets.keeping.steps import Invoke, Step
from stoker.datasets.keeping.tokenizers import TokenizerKeys
from stoker.datasets.keeping.values import NOTHING, Ledger, Recipe, Value, compute
from stoker.errors import NoFastPath
from stoker.storage.change_time import settled_version_of

_MOST_STEPS = 32  # in a chain, each of which costs a key
# On an opened image, these give the same whatever has been drawn since.
_WITHOUT_OPTIONS = ("copy", "get_dimensions", "get_image_num_channels", "get_image_size")
_RECIPE = operator.attrgetter("recipe")


class Link(NamedTuple):
    """Stands for a deferred argument in a log."""

    key: bytes | None


class Logged(NamedTuple):
    key: bytes
    step: Step
    lineage: Lineage
    size: int


@dataclass(slots=True)
class Shared:
    """What the rows of an epoch have in common."""

    functions: KnownFunctions
    tokenizers: TokenizerKeys
    lineages: Lineage
    shelf: Shelf | None = None
    # Called at the first reader, since it asks the dataset for its length
    open_shelf: Callable[[], Shelf | None] | None = None
    take_ready: Callable[[str], Ready | None] | None = None  # for a path


class Chains:
    """`call` raises `NoFastPath`, before it has done anything, for a call that joins no chain."""

    def __init__(self, shared: Shared, ledger: Ledger, is_trial: bool = False) -> None:
        self._shared, self.ledger, self._is_trial = shared, ledger, is_trial
        self.is_on, self.has_read, self.records_warnings = True, False, False
        self.was_costly = False  # whether the last call's result is worth keeping
        self.private_draws = 0  # from generators that are not the global ones
        self.has_missed = self.wants_trial = False
        self.log: list[Logged] = []  # of a trial's steps that were not on the shelf
        self.journal = Journal(ledger)
        self._values: list[weakref.ref[Value]] = []
        self.spelling: str | None = None  # the row's own for the path, if that is read ahead
        self._files: list[tuple[str, tuple[int, ...]]] = []  # that were read, with their versions
        self._has_settled = False
        self._readers = 0
        self._first_draws = self._draws()

    def _draws(self) -> object:
        return (self.private_draws, generators_state()) if self._is_trial else None

    def call(
        self, site: object, invoke: Invoke, known: Known, args: tuple[Any, ...], keywords: Any
    ) -> Any:
        """Return a known call's result, which may be deferred."""
        keeps, parents = known.call.keeps, list[Value]()
        first = args[0] if args and type(args[0]) is Value else None
        if first is not None:  # the commonest ends of a chain, before any work
            if first.key is None or first.lineage.then((site, known.name)).follows_draw:
                raise NoFastPath("it follows a random draw")
        if not self.is_on and first is None and not self._takes_ready(keeps, args):
            raise NoFastPath("this pass keeps nothing")
        if self.records_warnings:
            raise NoFastPath("the code records its warnings")
        if len(args) > known.call.arguments:
            raise NoFastPath("it may work in place")
        step = Step(known, args, keywords, invoke, keys.current_settings())
        reads = keeps == "text" or (keeps == "file" and first is None)
        small = keys.describe(args[1:] if reads else args, keywords, parents)
        if reads == bool(parents):
            raise NoFastPath("it works on nothing that was read, or reads by what was")
        source = self._source_of(step) if reads else b""
        for parent in parents:
            source += self._key_of_parent(parent, known, parent is first)
        if reads:
            self._readers = min(self._readers + 1, _MOST_STEPS)
            lineage = self._shared.lineages.then((site, known.name, self._readers))
        else:
            lineage = parents[0].lineage.then((site, known.name))
        if lineage.follows_draw or lineage.depth > _MOST_STEPS:
            raise NoFastPath("it follows a random draw")
        key = key_of(marshal.dumps((known.call.name, step.settings.key, source, small), 2))
        if keeps != "remembered":
            return self._take(step, key, parents, lineage, small)

        if known.name == "__getitem__" and type(args[1]) is not str:
            raise NoFastPath("it takes some of an encoding's rows")
        name = id(parents[0]), args[1] if known.name == "__getitem__" else known.name
        if name not in (given := self.ledger.given):
            result = self._take(step, key, parents, lineage, small)
            if not parents[0].is_handed:
                given[name] = parents[0], step, key, result
            return result
        if given[name][2] != key:
            raise NoFastPath("the handle may give what it remembers in another form")
        return given[name][3]

    def _source_of(self, step: Step) -> bytes:
        """Return what names the data that a step reads."""
        name, args, shared = step.known.name, step.args, self._shared
        if shared.open_shelf is not None:
            shared.shelf, shared.open_shelf = shared.open_shelf(), None
        self.ledger.shelf, self.has_read = shared.shelf, True
        if step.known.call.keeps == "text":
            state = shared.tokenizers.state(args[0])
            step.as_it_was = partial(shared.tokenizers.as_it_was, args[0], state)
            return state.key
        if step.known.call.name in handles.OPENERS and handles.may_write(args, step.keywords):
            self.settle()
            raise NoFastPath("it opens a file for writing")
        if name == "File" and handles.hdf5_is_being_written():
            raise NoFastPath("an HDF5 file is open for writing")
        path = keys.path_of(args[0]) if args else None
        if path is None or (version := settled_version_of(path)) is None:
            raise NoFastPath("it reads something other than a file that is at rest")
        step.file = path, version
        self._files.append(step.file)
        self._takes_ready("file", args)
        return marshal.dumps((self.spelling or path, version), 2)

    def _takes_ready(self, keeps: str | None, args: tuple[Any, ...]) -> bool:
        """Take over what has been read ahead for a reader, and return whether there was any."""
        take = self._shared.take_ready
        if not (take and keeps == "file" and args and (ready := take(keys.path_of(args[0]) or ""))):
            return False
        self.journal.take_over(ready)
        return True

    def _key_of_parent(self, parent: Value, known: Known, is_first: bool) -> bytes:
        if type(parent) is not Value or parent.key is None or not parent.is_private:
            raise NoFastPath("its argument is no longer in a chain")
        role, kind = parent.record[:2]
        if kind in handles.FILES and (parent.is_read or not is_first):
            raise NoFastPath("the file has been read from, or is given by keyword")
        if role == HANDLE and known.call.name.startswith("operator:"):
            raise NoFastPath("it is an operator of a handle's")
        if role == HANDLE and parent.is_read and handles.is_image_file_class(kind):
            return parent.key + b"loaded;"  # which can add to its `info`
        # The order of a sum depends on the number of threads.
        return parent.key + b"%d;" % torch.get_num_threads() if kind is torch.Tensor else parent.key

    def _take(
        self, step: Step, key: bytes, parents: list[Value], lineage: Lineage, small: bytes
    ) -> Any:
        can_skip = not self.ledger.is_check and all(parent.recipe for parent in parents)
        if can_skip and parents and self._has_settled:  # a skipped call may need the file again
            can_skip = self.are_files_unchanged()
        if can_skip and (record := self.journal.find(key)) is not None:
            content = self._skip(step, key, parents, record)
            # Other rows may work on the same file in other ways. But if an earlier pass has not
            # made the next call, its arguments may well be new each time.
            can_grow = self.journal.is_of_this_pass(key)
        else:
            lineage.note(small)
            has_drawn = self._check_draws(step, parents, lineage)
            content, record = self._make(step, parents)
            is_random_box = has_drawn and not isinstance(step.args[-1], int | np.integer)
            if record is None or (record.role == FRESH and is_random_box):
                return concrete(content)
            if self._is_trial:
                self.log.append(Logged(key, _linked(step), lineage, record.size))
            self.journal.add(key, parents, record)
            can_grow, can_skip = True, False

        if (role := record.role) == SAME:
            return parents[record.base]
        self.was_costly = is_costly = worth.is_costly(step, parents, record)
        if role == SMALL and is_costly:
            self.journal.keep_small(key)
        if role == SMALL:
            return content
        value = self.new_value(record, key, content)
        if can_skip:
            value.recipe = Recipe(value, step)
            if parents and parents[0].record.kind in handles.FILES:
                self.ledger.readers_of_files.append(value)
        value.lineage, value.can_grow, value.draws = lineage, can_grow, self._draws()
        value.is_costly = is_costly
        if record.base >= 0:
            value.depend_on(parents[record.base])
        else:
            value.narrower = worth.narrower_than(record, step, parents)
        if role != TUPLE:
            return value
        return Container(tuple(self._part(step, value, number) for number in range(record.length)))

    def new_value(self, record: Record, key: bytes | None, content: Any) -> Value:
        self._values.append(weakref.ref(value := Value(self.ledger, record, key, content)))
        return value

    def _skip(self, step: Step, key: bytes, parents: list[Value], record: Record) -> Any:
        """Prepare a step to be made later, if ever. Return its content if that is at hand."""
        step.args = _with_recipes(step.args)
        step.keywords = step.keywords and _with_recipes(step.keywords)
        for parent in parents:
            parent.is_read = True
            if parent.record.role == HANDLE and record.role not in (HANDLE, SAME):
                _note_missed(step, parent)
        if record.role == SMALL:
            return unpack(record.small)
        return self.journal.ready_content(key)

    def _check_draws(self, step: Step, parents: list[Value], lineage: Lineage) -> bool:
        """Raise if a step's key may never come again. Return whether its arguments may be drawn."""
        if parents and parents[0].record.role in (HANDLE, TUPLE):
            # A file has only so many parts, and an opened image only one plain copy.
            is_image = handles.is_image_file_class(parents[0].record.kind)
            if not is_image or step.known.name in _WITHOUT_OPTIONS:
                if self._is_trial and lineage.varies and not lineage.is_drawn:
                    lineage.is_drawn = self._draws() != self._first_draws
                return lineage.is_drawn
        if not all(parent.can_grow for parent in parents):
            raise NoFastPath("an earlier pass has not made it")
        if self._is_trial:
            draws = self._draws()
            is_drawn = lineage.varies and draws != self._first_draws
            lineage.follows_draw = is_drawn or any(parent.draws != draws for parent in parents)
        elif self.ledger.is_ahead:  # its steps have passed a trial
            return False
        elif lineage.follows_draw is None:
            self.wants_trial = True
        if lineage.follows_draw or (parents and lineage.follows_draw is None):
            raise NoFastPath("it follows a random draw")
        return False

    def _make(self, step: Step, parents: list[Value]) -> tuple[Any, Record | None]:
        for parent in parents:
            if parent.key in self.journal.recent:  # the chain branches here
                parent.keep()
            parent.is_read = True
        self.has_missed = True
        return _make_for_real(step, parents)

    def _part(self, step: Step, whole: Value, number: int) -> Any:
        try:
            if getitem := self._shared.functions.find(operator.getitem, "getitem"):
                return self.call(number, step.invoke, getitem, (whole, number), {})
        except NoFastPath:
            pass
        return whole.real()[number]

    def are_files_unchanged(self) -> bool:
        return all(settled_version_of(path) == version for path, version in self._files)

    def settle(self) -> None:
        """Give each value its content, before what could change how it is made."""
        self._has_settled = True
        values = [value for reference in self._values if (value := reference()) is not None]
        self._values = list(map(weakref.ref, values))
        for value in values:
            if value.is_private:
                value.keep()
                value.concrete() if value.record.kind is torch.Tensor else value.content()


def _linked(step: Step) -> Step:
    args, keywords = mapped((step.args, step.keywords), lambda value: Link(value.key))
    return replace(step, args=args, keywords=keywords)


def _with_recipes(arguments: Any) -> Any:
    return keys.snapshot(mapped(arguments, _RECIPE))


def _note_missed(step: Step, handle: Value) -> None:
    """Note what a skipped call would have done to a handle, in case that is opened after all."""
    if handle.record.kind in handles.FILES:
        handle.missed.append(partial(_read_from, replace(step, args=step.args[1:])))
    elif handles.is_image_file_class(handle.record.kind) and not step.known.name.startswith("get_"):
        handle.missed.append(partial(_load, step.settings))


def _read_from(rest: Step, file: Any) -> None:
    rest.run_late(partial(rest.invoke, rest.known.function, (file, *rest.args), rest.keywords))


def _load(settings: keys.Settings, image: Any) -> None:
    with settings.restored():
        image.load()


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
    return content, None
