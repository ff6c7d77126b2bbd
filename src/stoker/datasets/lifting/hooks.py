"""Compiles a private copy of a function, with quicker stand-ins for a few costly calls.

The copy runs eagerly, with the real `self`, globals and closure, and has the user's file name and
line numbers. Each hook returns a real object of the real type, or leaves the call to the library.
"""

import ast
import builtins
import os
import time
import types
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker.batch import buffers
from stoker.datasets.lifting.equality import identical, is_due
from stoker.datasets.lifting.pictures import ImageFiles, PictureBatch, Pictures
from stoker.datasets.lifting.semantics import Readers
from stoker.datasets.lifting.varying import numbers_in, rows_of
from stoker.errors import NoFastPath
from stoker.media.image.decoding import BYTES
from stoker.media.image.operations import registry
from stoker.media.image.pixels import Form, Pixels, form_of
from stoker.runtime.notices import notice
from stoker.usercode import source as source_code
from stoker.usercode.bytecode import codes_in

_PLACEHOLDER = "<the hooks>"  # a constant in the copy's code, which is then replaced by them
_HOOKED_NAMES = ("load", "tensor", "as_tensor", "transform", "transforms")
_LEAST_PIXELS = 128 * 128  # for a smaller image, torchvision itself is as quick
_LEAST_BYTES = 1 << 12
_LEAST_SECONDS_TO_KEEP = 5e-4  # a smaller image is decoded about as quickly as it is looked up
_PATIENCE = 8  # a hook is turned off after this many failed or slower calls in a row


@dataclass
class _HookRecord:
    uses: int = 0
    misses: int = 0
    differs: bool = False
    real_seconds: float = 0.0


class _Marker(ast.NodeTransformer):
    """Rewrites `f(x)` as `hooks.pick(f)(x)`, where `f` may be something that has a hook."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.Call(
                ast.Attribute(ast.Call(opener, [path], []), "convert"),
                [ast.Constant("RGB" | "L") as mode],
                [],
            ) if not isinstance(path, ast.Starred):
                opener = (
                    opener.args[0] if _is_hook(opener) and isinstance(opener, ast.Call) else opener
                )
                return ast.copy_location(_hook_call("converted", [opener, path, mode], node), node)
            case ast.Call(ast.Name(name)) if not hasattr(builtins, name):
                pass
            case ast.Call(ast.Attribute(ast.Name("self") | ast.Call(ast.Name("super")))):
                pass
            case ast.Call(ast.Attribute(_, name)) if name in _HOOKED_NAMES:
                pass
            case _:
                return node
        node.func = _hook_call("pick", [node.func], node.func)
        return node


def _hook_call(name: str, args: list[ast.expr], place: ast.expr) -> ast.Call:
    call = ast.Call(ast.Attribute(ast.Constant(_PLACEHOLDER), name, ast.Load()), args, [])
    return ast.fix_missing_locations(ast.copy_location(call, place))


def _is_hook(node: ast.expr) -> bool:
    return ast.unparse(node).startswith(repr(_PLACEHOLDER))


@dataclass(frozen=True, eq=False)
class _WeakHooks:
    """Like `weakref.proxy`, but hashable, as the constants of code must be."""

    hooks: "weakref.ref[Hooks]"

    def __getattr__(self, name: str) -> Any:
        return getattr(self.hooks(), name)


class Hooks:
    """The hooked copies of one dataset's functions. `used` names the hooks that have been used."""

    def __init__(self, readers: Readers) -> None:
        self._readers, self.used = readers, set[str]()
        self._codes: dict[tuple[types.CodeType, str], types.CodeType | None] = {}
        self._records: dict[str, _HookRecord] = {}

    def begin_epoch(self) -> None:
        self._records = {name: record for name, record in self._records.items() if record.differs}

    def copy_of(self, function: Any) -> Any:
        """Return a function or method with hooks, or itself if its source is not at hand."""
        if type(function) is types.MethodType:
            copy = self.copy_of(function.__func__)
            return (
                function if copy is function.__func__ else types.MethodType(copy, function.__self__)
            )
        if type(function) is not types.FunctionType:
            return function
        if (key := (function.__code__, function.__code__.co_filename)) not in self._codes:
            self._codes[key] = None
            with suppress(Exception):  # Python 3.11's parser can fail while other threads run
                self._codes[key] = self._compile(function)
        if (code := self._codes[key]) is None:
            return function
        copy = types.FunctionType(
            code, function.__globals__, None, function.__defaults__, function.__closure__
        )
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    def _compile(self, function: types.FunctionType) -> types.CodeType | None:
        if (source := source_code.source_of(function)) is None:
            return None
        original, tree = function.__code__, source_code.parsed(source.text)
        [definition] = source_code.definitions_of(original, tree)
        # A function or class that it defines could be pickled, and the hooks cannot.
        inner = [node for node in ast.walk(definition) if node is not definition]
        if any(isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda) for node in inner):
            return None
        body = definition.body
        definition.body = (
            list(map(_Marker().visit, body)) if isinstance(body, list) else _Marker().visit(body)
        )
        place = original.co_qualname, original.co_firstlineno, original.co_freevars
        codes = codes_in(source_code.compiled(tree, original))
        code = next(
            (c for c in codes if (c.co_qualname, c.co_firstlineno, c.co_freevars) == place), None
        )
        return None if code is None else self._bound(code)

    def _bound(self, code: types.CodeType) -> types.CodeType:
        """Put these hooks in the place of the placeholder, also in comprehensions."""
        constants = list(code.co_consts)
        for number, constant in enumerate(constants):
            if isinstance(constant, types.CodeType):
                constants[number] = self._bound(constant)
            elif type(constant) is str and constant == _PLACEHOLDER:
                # The collector does not look inside code, so it would never free such a cycle.
                constants[number] = _WeakHooks(weakref.ref(self))
        return code.replace(co_consts=tuple(constants))

    def pick(self, function: Any) -> Any:
        """Return what to call in place of `function`."""
        if function is torch.load:
            return partial(self._call, "torch.load", self._load, function)
        if function is torch.tensor or function is torch.as_tensor:
            return partial(self._tensor, function)
        if isinstance(function, types.FunctionType | types.MethodType):
            return self.copy_of(function)
        return (
            partial(self._transform, function) if registry.is_from_library(function) else function
        )

    def converted(self, opener: Any, path: Any, mode: str) -> Any:
        """`opener(path).convert(mode)`."""
        if opener is not Image.open or not isinstance(path, str | os.PathLike):
            return opener(path).convert(mode)
        return self._call("Image.open", self._decode, _open_and_convert, path, mode)

    def _tensor(self, real: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        rows = args[0] if len(args) == 1 and not keywords else None
        if (
            type(rows) is not list
            or not rows
            or type(rows[0]) is not np.ndarray
            or rows[0].nbytes * len(rows) < _LEAST_BYTES
        ):
            return real(*args, **keywords)
        # The real call is too slow to check in full, so only the first element of the first two
        # arrays is compared.
        corner = [row[(slice(1),) * row.ndim] for row in rows[:2] if type(row) is np.ndarray]
        try:
            if identical(_stacked(corner), real(corner)):
                self.used.add("torch.tensor")
                return _stacked(rows)
        except Exception:  # the real call says what is wrong
            pass
        return real(rows)

    def _transform(self, real: Any, *args: Any, **keywords: Any) -> Any:
        is_image = len(args) == 1 and not keywords and isinstance(args[0], Image.Image)
        if not is_image or args[0].width * args[0].height < _LEAST_PIXELS:
            return real(*args, **keywords)
        return self._call("transforms", self._run_exactly, real, *args)

    def _call(
        self,
        name: str,
        quick: Callable[..., Any],
        real: Callable[..., Any],
        *args: Any,
        **keywords: Any,
    ) -> Any:
        """Call `quick` in place of `real`, as long as it gives the same and takes less time."""
        record = self._records.setdefault(name, _HookRecord())
        if record.misses < _PATIENCE:
            state, kept = torch.get_rng_state(), self._readers.kept_bytes
            try:
                start = time.perf_counter()
                found = quick(real, *args, **keywords)
                seconds, allowed = time.perf_counter() - start, record.real_seconds
                if allowed > _LEAST_SECONDS_TO_KEEP:
                    allowed *= self._readers.slack_since(kept)
                is_slower = seconds > allowed > 0
                if is_due(record.uses):
                    self._check(
                        name,
                        record,
                        (found, torch.get_rng_state()),
                        state,
                        partial(real, *args, **keywords),
                    )
                record.uses, record.misses = record.uses + 1, (record.misses + 1) * is_slower
                self.used.add(name)
                return found
            except Exception:  # the real call gets further, or raises what the user expects
                record.misses += 1
                torch.set_rng_state(state)
        return real(*args, **keywords)

    def _check(
        self,
        name: str,
        record: _HookRecord,
        ours: Any,
        state: torch.Tensor,
        real: Callable[[], Any],
    ) -> None:
        torch.set_rng_state(state)
        start = time.perf_counter()
        theirs = real(), torch.get_rng_state()
        record.real_seconds = time.perf_counter() - start
        if not identical(ours, theirs):
            record.misses, record.differs = _PATIENCE, True
            notice(
                f"Stoker's stand-in for {name} gave another result than the call itself, "
                "and is off."
            )
            raise NoFastPath

    def _load(self, load: Callable[..., Any], path: Any, **keywords: Any) -> Any:
        [loaded] = rows_of(self._readers.saved.read(load, [path], keywords), 1)
        return loaded

    def _decode(self, _: Any, path: Any, mode: str) -> Any:
        files = ImageFiles([path], mode, self._readers.pixels)
        pictures = Pictures(files, Form("pil", BYTES, len(mode)), PictureBatch())
        pixels = pictures.pixels()
        pixels.infos = pictures.source()[0].infos
        return pixels.items()[0]

    def _run_exactly(self, transform: Any, image: Any) -> Any:
        if (form := form_of(image)) is None or (
            plan := self._readers.plans.get(transform, form)
        ).form.kind == "pil":
            raise NoFastPath
        # Other ways to a tensor leave its channels last in memory, where sums round differently.
        names = [type(part).__name__ for part in registry.flattened(transform)]
        if "ToTensor" not in names or {*names[names.index("ToTensor") + 1 :]} - {"Normalize"}:
            raise NoFastPath
        batch = PictureBatch()
        pixels = Pictures(Pixels.of([image], form), form, batch).then(plan).pixels()
        batch.finish()
        return pixels.items()[0].clone()


def _open_and_convert(path: Any, mode: str) -> Any:
    return Image.open(path).convert(mode)


def _stacked(rows: list[Any]) -> torch.Tensor:
    first = numbers_in(rows[0])
    if first is None or not all(
        type(x) is np.ndarray and (x.dtype, x.shape) == (first.dtype, first.shape) for x in rows
    ):
        raise NoFastPath
    return torch.from_numpy(
        np.stack(rows, out=buffers.empty((len(rows), *first.shape), first.dtype))
    )
