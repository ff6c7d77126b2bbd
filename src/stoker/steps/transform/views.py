"""Recognises a transform that only makes several views of one image, as SimCLR and DINO do.

A copy of its function is called once, with recorders in place of the image and of all that is
callable. The copy can reach nothing else but plain values and a few builtins, so it has no side
effects, and if it does anything more with the image than pass it on, it fails and is left alone.
"""

import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stoker.batch.nested import leaves, map_leaves
from stoker.errors import NoFastPath
from stoker.media.image.operations.registry import flattened, is_from_library
from stoker.usercode import bytecode
from stoker.usercode.shipped import has_hooks, is_as_shipped

_BUILTINS = {each.__name__: each for each in (range, len, list, tuple, dict, enumerate, zip, map)}
# These could act on more than the recorders, or catch their errors.
_UNSAFE_OPERATIONS = {"STORE_ATTR", "IMPORT_NAME", "PUSH_EXC_INFO"}
_MOST_CALLS = 256


@dataclass(frozen=True, eq=False, slots=True)
class _Result:
    """Stands for what call number `number` returns. Number 0 is the image itself."""

    number: int

    def __bool__(self) -> bool:
        raise NoFastPath

    def __eq__(self, other: object) -> bool:
        raise NoFastPath


@dataclass(frozen=True)
class Views:
    """The calls that a function makes, and the structure that it returns their results in.

    Each call is a transform and the number of the earlier result that it is given.
    """

    calls: list[tuple[Any, int]]
    structure: Any

    def used(self) -> set[int]:
        """Return the numbers of the results that the function returns."""
        return {result.number for result in leaves(self.structure)}

    def arranged(self, results: Sequence[Any]) -> Any:
        """Return what the function would, given the image and then the result of each call."""
        return map_leaves(lambda result: results[result.number], self.structure)


def views_of(transform: Any) -> Views | None:
    """Return the calls that `transform` comes down to, or None if it does more than that."""
    if is_from_library(transform) and type(transform).__name__ == "Lambda":
        if not is_as_shipped(transform):
            return None
        transform = transform.lambd if getattr(transform, "types", (object,)) == (object,) else None
    calls: list[tuple[Any, int]] = []
    try:
        structure = _sandboxed(transform, calls)(_Result(0))
    except Exception:
        return None
    if any(type(leaf) is not _Result for leaf in leaves(structure)):
        return None
    is_worthwhile = any(is_from_library(one) for each, _ in calls for one in flattened(each))
    views = Views(calls, structure)
    # A result that goes nowhere was made for a side effect, or to be tested.
    needed = views.used() | {0, *(source for _, source in calls)}
    return views if is_worthwhile and len(needed) > len(calls) else None


def _sandboxed(transform: Any, calls: list[tuple[Any, int]]) -> Callable[[_Result], Any]:
    """Return a copy of the function that calling `transform` runs, which notes its `calls`."""

    def stand_in(value: Any) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) in (list, tuple, torch.nn.ModuleList):
            return tuple(map(stand_in, value))  # so that appending, which would be lost, fails
        if not callable(value) or isinstance(value, type):
            raise NoFastPath

        def record(given: _Result, /) -> _Result:
            if type(given) is not _Result or len(calls) >= _MOST_CALLS:
                raise NoFastPath
            calls.append((value, given.number))
            return _Result(len(calls))

        return record

    class Attributes:
        def __getattribute__(self, name: str) -> Any:
            if not _is_plain_attribute(transform, name):
                raise NoFastPath
            return stand_in(getattr(transform, name))

    is_function = isinstance(transform, types.FunctionType)
    function = transform if is_function else _method_of(transform)
    code = function.__code__
    if bytecode.assigns_outer_variables(code) or _UNSAFE_OPERATIONS & bytecode.operations_in(code):
        raise NoFastPath("it may have side effects")
    names = {
        load.name: stand_in(function.__globals__[load.name])
        for load in bytecode.loads_in(code)
        if load.scope == "global" and load.name in function.__globals__
    }
    cells = [types.CellType(stand_in(cell.cell_contents)) for cell in function.__closure__ or ()]
    defaults = stand_in(function.__defaults__)
    copy = types.FunctionType(
        code, names | {"__builtins__": _BUILTINS}, None, defaults, tuple(cells)
    )
    return copy if is_function else types.MethodType(copy, Attributes())


def _method_of(transform: Any) -> Any:
    kind = type(transform)
    if kind.__call__ is not torch.nn.Module.__call__:
        return kind.__call__
    if has_hooks(transform) or "forward" in vars(transform):
        raise NoFastPath
    return kind.forward


def _is_plain_attribute(transform: Any, name: str) -> bool:
    """Whether getting it runs none of the user's code, as a property would."""
    attributes = vars(transform)
    return name in attributes or name in attributes.get("_modules", ())
