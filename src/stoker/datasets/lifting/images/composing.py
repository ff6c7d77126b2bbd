"""Takes apart a transform that holds the user's own functions, so that those can be lifted too."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from stoker.datasets import guards
from stoker.datasets.lifting.images.lifted import LiftedImages
from stoker.datasets.lifting.varying import Stack
from stoker.errors import NoFastPath
from stoker.media.image.operations import registry
from stoker.media.image.operations.options import is_v2


@dataclass(frozen=True)
class Chain:
    """The result of a call that is to pass `value` through each of `functions` in turn."""

    functions: list[Any]
    value: Any


def as_chain(parts: tuple[Any, ...], value: Any) -> Chain | None:
    """Return the calls that a transform's parts make, or None if none is of the user's code."""
    if len(parts) == 1 and _is_lambda(transform := parts[0]):
        guards.check_code(transform)
        # That of v2 looks into containers, and skips what is not of its `types`.
        is_one_array = isinstance(value, LiftedImages | Stack)
        if is_v2(transform) and not (is_one_array and transform.types == (object,)):
            raise NoFastPath("a Lambda of v2 has types, or is given other than an image or array")
        return Chain([transform.lambd], value)
    if not any(map(_is_users, parts)):
        return None
    functions: list[Any] = []
    for is_users, run in groupby(parts, _is_users):
        steps = tuple(run)
        functions += steps if is_users else [registry.Composed(steps)]
    return Chain(functions, value)


def _is_lambda(part: Any) -> bool:
    return registry.is_from_library(part) and type(part).__name__ == "Lambda"


def _is_users(part: Any) -> bool:
    is_known = registry.is_from_library(part) or type(part) is torch.nn.Identity
    return _is_lambda(part) or not is_known
