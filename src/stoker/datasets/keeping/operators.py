"""Applies operators as the user's own line would, and says which may join a chain.

NumPy computes `a * 2 + b` in the memory of `a * 2` if that is large and nothing else refers to it.
The result then has that temporary's layout, where a new array might have another.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from stoker.datasets.keeping.deferred import Container, real
from stoker.datasets.keeping.records import FRESH
from stoker.datasets.keeping.values import Value

_REUSED_BYTES = 1 << 18  # from here on
# Each takes its operands out of a list, so as to add no reference to them.
_REUSING: dict[str, Callable[[list[Any]], Any]] = {
    "add": lambda both: both.pop(0) + both.pop(),
    "sub": lambda both: both.pop(0) - both.pop(),
    "mul": lambda both: both.pop(0) * both.pop(),
    "truediv": lambda both: both.pop(0) / both.pop(),
    "floordiv": lambda both: both.pop(0) // both.pop(),
    "and_": lambda both: both.pop(0) & both.pop(),
    "or_": lambda both: both.pop(0) | both.pop(),
}
_NUMBERS = (int, float, np.number, np.ndarray, torch.Tensor)


def natively(name: str, operands: tuple[Any, ...]) -> Callable[[], Any]:
    """Return what applies an operator to real objects."""
    given = list(map(real, operands))
    if name in _REUSING and any(type(x) is np.ndarray and x.nbytes >= _REUSED_BYTES for x in given):
        return partial(_REUSING[name], given)
    return partial(getattr(operator, name), *given)


def can_chain(name: str, operands: tuple[Any, ...]) -> bool:
    """Python's own operators, as in `[x] * 2`, give their operands and not copies."""
    if type(first := operands[0]) is not Value and not issubclass(type(first), _NUMBERS):
        return False
    if name != "getitem" and Container in map(type, operands):
        return False
    if name not in _REUSING or min(map(_axes_of, operands)) < 2:
        return True
    return not any(map(_may_lend_its_layout, operands))


def _axes_of(operand: Any) -> int:
    if type(operand) is Value:
        return int(operand.record.facts.get("ndim", 0))
    return operand.ndim if type(operand) is np.ndarray else 0


def _may_lend_its_layout(operand: Any) -> bool:
    if type(operand) is not Value or operand.record.role != FRESH:
        return False
    return operand.record.size >= _REUSED_BYTES and not operand.record.facts.get("<is_c_order>", 1)
