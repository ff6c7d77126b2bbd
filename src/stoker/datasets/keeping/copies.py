"""The private copies of the user's functions, which drop their sites that turn out to be idle.

Executions are counted and never timed, so that the machine's load decides nothing.
"""

import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.datasets.keeping import deferred
from stoker.datasets.keeping.known import BARRIERS
from stoker.datasets.keeping.rewriting import SITES, rewrite
from stoker.usercode.bytecode import names_in
from stoker.usercode.source import SourceCode, source_of
from stoker.usercode.tokenizer_state import BACKEND_NAMES

_IDLE_PER_COMPILATION = 4096  # executions of sites that take about as long
_IDLE_PER_USE = 256
_IDLE_TRIAL = 64  # of a site that has been of no use yet
_TRIAL_CALLS = 16


@dataclass(slots=True)
class Usage:
    """How often sites had something to do, and how often they only passed a call on."""

    uses: int = 0
    idle: int = 0


class Copy:
    """`make_site` takes the source, a line, and the copy's usage."""

    def __init__(self, source: SourceCode, make_site: Callable[[SourceCode, int, Usage], Any]):
        self.source, self.usage, self.calls = source, Usage(), 0
        # A helper that writes files only now and then must still be seen to.
        self.usage.uses += not BARRIERS.isdisjoint(names_in(source.code))
        self.sites = Sites()
        self._cell = types.CellType(self.sites)
        self._code: types.CodeType | None = None
        self._whole = self._code  # with all sites
        if (rewritten := rewrite(source)) is not None:
            self._code = self._whole = rewritten.code
            for number, line in rewritten.lines.items():
                self.sites[number] = make_site(source, line, self.usage)
        self._only = frozenset(self.sites)

    @property
    def is_of_use(self) -> bool:
        """Whether it is worth calling with real arguments."""
        return self._code is not None and (self.usage.uses > 0 or self.calls < _TRIAL_CALLS)

    def of(self, function: types.FunctionType, is_whole: bool) -> types.FunctionType | None:
        """Return the copy, with the function's present globals, closure and defaults."""
        self.calls += 1
        if self.usage.idle > _IDLE_PER_COMPILATION:
            self._drop_idle_sites()
        if (code := self._whole if is_whole else self._code) is None:
            return None
        cells: tuple[Any, ...] = (self._cell,) if code.co_freevars else ()
        if function.__closure__:
            by_name = dict(zip(self.source.code.co_freevars, function.__closure__, strict=True))
            by_name[SITES] = self._cell
            cells = tuple(by_name[name] for name in code.co_freevars)
        copy = types.FunctionType(code, function.__globals__, None, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    def _drop_idle_sites(self) -> None:
        self.usage.idle = 0
        sites = self.sites.items()
        only = frozenset(
            n for n, site in sites if site.idle <= _IDLE_PER_USE * site.uses + _IDLE_TRIAL
        )
        if only != self._only and (rewritten := rewrite(self.source, only)) is not None:
            self._only, self._code = only, rewritten.code


class Sites(dict[int, Any]):
    """All that rewritten code refers to: its sites by number, and these helpers."""

    real = staticmethod(deferred.real)
    members = staticmethod(deferred.members)
    real_members = staticmethod(deferred.real_members)
    held = staticmethod(deferred.held)
    method = staticmethod(deferred.method)
    index = np.s_


class Copies:
    """Those of one loader."""

    def __init__(self, make_site: Callable[[SourceCode, int, Usage], Any]) -> None:
        self._make_site = make_site
        self.sees_backend = False  # whether any of the code reaches into a tokenizer
        self._by_code: dict[int, tuple[types.CodeType, Copy | None]] = {}

    def find(self, function: types.FunctionType) -> Copy | None:
        code = function.__code__
        if (found := self._by_code.get(id(code))) is None:
            source = source_of(function)
            copy = None if source is None else Copy(source, self._make_site)
            found = self._by_code[id(code)] = code, copy
            self.sees_backend |= copy is not None and bool({*BACKEND_NAMES} & {*names_in(code)})
        return found[1]

    def all(self) -> list[Copy]:
        return [copy for _, copy in list(self._by_code.values()) if copy is not None]

    def forget_times(self) -> None:
        for site in (site for copy in self.all() for site in copy.sites.values()):
            site.seconds = [0.0, 0.0]
