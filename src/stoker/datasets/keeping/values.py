"""The results of known calls, while nothing but further known calls has had them.

A value is *private* at first, and its key then names its content. It is *handed over* when other
code is to have it, which may change it. Just before that it is kept, if it is worth keeping.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from stoker.arrays import Array
from stoker.datasets.keeping import handles
from stoker.datasets.keeping.deferred import Deferred, real
from stoker.datasets.keeping.lineages import Lineage
from stoker.datasets.keeping.packing import unpack
from stoker.datasets.keeping.rasters import Raster, concrete
from stoker.datasets.keeping.records import FRESH, HANDLE, Record
from stoker.datasets.keeping.shelf import Shelf
from stoker.datasets.keeping.steps import Step, stand_in_for
from stoker.errors import NoFastPath

NOTHING: Any = object()


@dataclass(slots=True)
class Ledger:
    """What the values of one row have in common."""

    shelf: Shelf | None = None  # from the first reader on
    is_check: bool = False  # whether all calls are made, and compared with what was kept
    is_ahead: bool = False  # whether they are made for a coming row, on the pool
    has_kept: bool = False
    is_whole: bool = True  # whether each value that has left a chain is on the shelf
    used: set[bytes] = field(default_factory=set)  # the keys of those that have left one
    # What handles remember: by handle and name, the handle, its step, the step's key and result
    given: dict[tuple[int, Any], tuple["Value", Step, bytes, Any]] = field(default_factory=dict)
    readers_of_files: list["Value"] = field(default_factory=list)  # which move a file's position

    def end_row(self) -> None:
        """Let go of the values, which refer to the ledger."""
        self.given.clear()
        self.readers_of_files.clear()


class Recipe(Deferred):
    """How to make a skipped value, from the recipes of its arguments.

    It does not keep the value alive, so that a file closes when the user's last variable goes.
    """

    __slots__ = ("_is_handle", "_key", "_shelf", "_step", "_value", "was_handed")

    def __init__(self, value: "Value", step: Step) -> None:
        self._value, self._step, self.was_handed = weakref.ref(value), step, False
        self._shelf = value.ledger.shelf if value.record.role == FRESH else None
        self._key, self._is_handle = value.key or b"", value.record.role == HANDLE

    def make(self, is_anew: bool = False, base: "Value | None" = None) -> Any:
        """With `is_anew`, it shares nothing with any value. A view is made of its very `base`."""

        def form_of(argument: Recipe) -> Any:
            if (value := argument._usable(is_anew, base)) is not None:
                return value.quickest_form()
            made = argument._unpacked_or_made(is_anew)
            is_spent = type(made) in handles.FILES and not self._is_handle
            return files.enter_context(made) if is_spent else made

        def content_of(argument: Recipe) -> Any:
            value = argument._usable(is_anew, base)
            return concrete(form_of(argument)) if value is None else value.concrete()

        with ExitStack() as files:
            return self._step.run_late(partial(compute, self._step, form_of, content_of))

    def _usable(self, is_anew: bool, base: "Value | None") -> "Value | None":
        value = None if is_anew else self._value()
        if value is None or value is base:
            return value
        # The row's own file is at the position that the skipped call would have left.
        return value if value.is_private and value.record.kind not in handles.FILES else None

    def _unpacked_or_made(self, is_anew: bool) -> Any:
        if self._shelf is not None and (packed := self._shelf.value(self._key)) is not None:
            return unpack(packed)
        return self.make(is_anew or self.was_handed)  # its source may remember what was changed


class Value(Deferred):
    """A call's result. One with a `recipe` was skipped, and gets its content only if needed.

    A view, and a handle within a handle, has a `base`, with which it is handed over.
    """

    __slots__ = (
        *("__weakref__", "_content", "_is_offered", "_packed", "_views", "base", "can_grow"),
        *("draws", "is_closed", "is_costly", "is_handed", "is_read", "key", "ledger", "lineage"),
        *("missed", "narrower", "recipe", "record"),
    )

    lineage: Lineage  # if it has a key

    def __init__(self, ledger: Ledger, record: Record, key: bytes | None, content: Any) -> None:
        self.ledger, self.record, self.key, self._content = ledger, record, key, content
        self.recipe: Recipe | None = None
        self.base: Value | None = None
        self.narrower: Value | None = None  # which is kept in its place
        self.draws: object = None  # in a trial, the generators' state when it was made
        self.is_costly = False  # whether making it takes longer than copying it
        self.can_grow = False  # whether its chain may get a call that has no record
        self.missed: list[Callable[[Any], object]] = []  # what skipped calls would do to a handle
        self.is_read = False  # whether a known call has had it, which moves a file's position
        self.is_handed = self.is_closed = False
        self._is_offered = False  # to the shelf
        self._packed: Array | None = None  # its copy there
        self._views: list[weakref.ref[Value]] = []

    def depend_on(self, base: "Value") -> None:
        self.base = base
        base._views.append(weakref.ref(self))

    @property
    def owner(self) -> "Value":
        return self if self.base is None else self.base.owner

    @property
    def narrowest(self) -> "Value":
        owner = self.owner
        return owner if owner.narrower is None or owner.narrower.is_handed else owner.narrower

    @property
    def is_private(self) -> bool:
        """Whether it is still as its call left it."""
        return not self.is_handed and not self.owner.is_closed

    @property
    def computed(self) -> Any:
        """Its content so far, or `NOTHING`."""
        return self._content

    def real(self) -> Any:
        if not self.is_handed:
            owner = self.owner
            owner.keep()
            owner._hand_over()
        return self._content

    def has_method(self, name: str) -> bool:
        return callable(getattr(self.record.kind, name, None))

    def spoil(self) -> None:
        """Hand it over without keeping it, since a call may have changed it."""
        self.owner._is_offered, self.owner.narrower = True, None
        self.real()

    def _hand_over(self) -> None:
        content = self.concrete()
        for view in self._live_views():  # now, before other code can reshape their base
            view._hand_over()
        for (_, name), (handle, step, _, given) in list(self.ledger.given.items()):
            if handle is self and step.run(lambda _: content) is not (given := real(given)):
                if (attribute := handles.REMEMBERED_IN.get(name)) and name == step.known.name:
                    setattr(content, attribute, given)
                else:
                    content[name] = given
        self.is_handed, self.narrower = True, None
        if self.recipe is not None:
            self.recipe.was_handed = True

    def _live_views(self) -> list["Value"]:
        return [view for reference in self._views if (view := reference()) is not None]

    def close(self, close: Callable[[Any], object]) -> None:
        """Close a handle, now if it is open, and else if it ever is."""
        self.missed.append(close)
        self.is_closed = True
        if self._content is not NOTHING:
            self.content()

    def keep(self) -> None:
        """Put it on the shelf, or the narrower value that it is quickly made from."""
        value, ledger = self.narrowest, self.ledger
        if value._is_offered or value.key is None or value.record.role != FRESH:
            return
        value._is_offered = True
        if not value.is_costly:
            return
        ledger.used.add(value.key)
        if (shelf := ledger.shelf) is None:
            return
        if not ledger.is_ahead and (value.can_grow or value._stored() is None):
            shelf.offer(value.key, value.record.size)
        if value._stored() is None:
            value._packed = shelf.keep(value.key, value.content()) if shelf.is_open else None
        elif ledger.is_check:
            shelf.check(value._packed, value._content)
        ledger.has_kept = True
        ledger.is_whole &= value._packed is not None

    def _stored(self) -> Array | None:
        shelf = self.ledger.shelf
        if self._packed is None and shelf is not None and self.record.role == FRESH:
            self._packed = None if self.key is None else shelf.value(self.key)
        return self._packed

    def content(self) -> Any:
        """Return the object, or an immutable form of it, for known calls alone."""
        if self._content is NOTHING:
            if self.base is not None:
                self.base.concrete()  # which makes its views if it is to be closed
            if self._content is NOTHING:
                self._content = self._unpacked_or_made()
        while self.missed:
            missed, self.missed = self.missed, []
            for view in self._live_views() if self.is_closed else ():
                view._open_all()
            for call in missed:
                call(self._content)
        return self._content

    def _unpacked_or_made(self) -> Any:
        if (packed := self._stored()) is not None:
            return unpack(packed)
        assert self.recipe is not None
        return self.recipe.make(base=self.base)

    def _open_all(self) -> None:
        self.content()
        for view in self._live_views():
            view._open_all()

    def concrete(self) -> Any:
        """Return the object itself, for known calls alone."""
        self._content = concrete(self.content())
        return self._content

    def quickest_form(self) -> Any:
        """Return the content for a stand-in, which is spared a conversion if it has been kept."""
        is_kept_image = self._packed is not None and self.record.facts.get("mode") in ("L", "RGB")
        if is_kept_image and type(self._content) is not Raster:
            return unpack(self._packed)
        return self.content()


def compute(step: Step, form_of: Callable[[Any], Any], content_of: Callable[[Any], Any]) -> Any:
    """Return a step's result, from its stand-in if that applies."""
    if (
        step.known.stand_in is not None
        and step.args
        and type(first := step.args[0]) in (Value, Recipe)
    ):
        try:
            form = form_of(first)
            result = stand_in_for(step.known, form, step.args[1:], step.keywords)
            if result is not form:  # for which the real call is as quick
                return result
        except NoFastPath:
            pass
    return step.run(content_of)


class Items(Deferred):
    """`encoding.items()`, over which a loop needs only the values."""

    __slots__ = ("_get", "_handle", "_real")

    def __init__(self, handle: Value, get: Callable[[str], Any]) -> None:
        self._handle, self._get, self._real = handle, get, None

    def real(self) -> Any:
        if self._real is None:
            self._real = self._handle.real().items()
        return self._real

    def real_members(self) -> Any:
        if self._handle.is_handed:
            return self.real()
        return ((name, real(self._get(name))) for name in self._handle.record.facts["<keys>"])

    members = real_members
