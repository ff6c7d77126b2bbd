"""Keeps a cache from freezing an augmentation, by running the user's code twice."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from stoker.batch import generators
from stoker.batch.field import OBJECTS
from stoker.batch.generators import AnyGenerator
from stoker.batch.tensors import from_tensor
from stoker.batch.values import Batch, Ragged, private, take
from stoker.query.step import Request
from stoker.runtime.once import Once
from stoker.usercode import local_generators

CACHE_FIRST = (
    "Put .cache() before that step. To keep one draw, seed it from the row, as in "
    "np.random.default_rng(row['_index']) after .select([..., '_index'])."
)

_SAMPLE = 16  # rows that are made twice, of code that shows no sign of drawing
# Code that draws gets so many more tries, since an augmentation may seldom change a row.
_MORE_ROWS, _MORE_SECONDS = 5_000, 1.0


class RepeatCheck:
    """Runs the user's `code` for a cache, and raises if it gives a row two different results.

    Draws alone prove nothing: albumentations draws for a plain resize, and a function may seed a
    generator from its row. They only decide how hard to look.
    """

    def __init__(self, code: Any, method: str, remedy: str = CACHE_FIRST) -> None:
        self._code, self._method, self._remedy = code, method, remedy
        self._signs: Once[tuple[list[AnyGenerator], bool]] = Once()
        self._has_sampled = False
        self._rows_left, self._seconds_left = _MORE_ROWS, _MORE_SECONDS

    def run(self, make: Callable[[Batch, Request], Batch], given: Batch, request: Request) -> Batch:
        """Return `make(given, request)`."""

        def make_first(count: int) -> Batch:
            positions = np.arange(count)
            # The code may write to what it is given.
            batch = {
                name: private(take(values, positions), OBJECTS) for name, values in given.items()
            }
            return make(batch, request.subset(positions))

        watched, makes_generators = self._signs.get(self._find_signs)
        count, states = len(request.rows), list(map(generators.state_of, watched))
        made = make_first(count)
        has_drawn = _differ(states, list(map(generators.state_of, watched)), exact=True)
        if makes_generators or has_drawn:
            began = time.perf_counter()
            self._compare(made, make_first(count), request, exact=True)
            while self._rows_left > 0 and time.perf_counter() - began < self._seconds_left:
                self._compare(made, make_first(count), request, exact=True)
                self._rows_left -= count
            self._seconds_left -= time.perf_counter() - began
        elif not self._has_sampled:  # compiled code, such as a tokenizer's dropout, draws unseen
            size = min(count, _SAMPLE)
            sample = made if size == count else make_first(size)
            self._compare(sample, make_first(size), request, exact=False)
            self._has_sampled = True
        return made

    def _find_signs(self) -> tuple[list[AnyGenerator], bool]:
        """The generators that the code can draw from, and whether it may make new ones."""
        watched = [*generators.GLOBAL, *local_generators.reached_by(self._code)]
        return watched, local_generators.may_be_made_by(self._code)

    def _compare(self, first: Batch, second: Batch, request: Request, exact: bool) -> None:
        for name in request.wanted.keys() & first.keys():
            if _differ(first[name], second[name], exact):
                # Not a `DataError`, which would mark only these rows as bad.
                raise ValueError(
                    f"the code in {self._method} is random: it gave two values of {name!r} for one "
                    f"row, and the cache would freeze one for all epochs. {self._remedy}"
                )


def _differ(first: Any, second: Any, exact: bool, depth: int = 16) -> bool:
    """Whether two results are seen to differ. Unless `exact`, floats may round as on a GPU."""

    def any_differ(ours: Any, theirs: Any) -> bool:
        pairs = zip(ours, theirs, strict=False)
        return len(ours) != len(theirs) or any(_differ(*pair, exact, depth - 1) for pair in pairs)

    if first is second or not depth:
        return False
    if type(first) is not type(second):
        return True
    if isinstance(first, Ragged):
        return any_differ((first.offsets, first.values), (second.offsets, second.values))
    if isinstance(first, Mapping):
        return any_differ(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple):
        return any_differ(first, second)
    if isinstance(first, torch.Tensor):
        first, second = from_tensor(first.to_dense()), from_tensor(second.to_dense())
    if not isinstance(first, float | complex) and not hasattr(first, "__array_interface__"):
        if hasattr(first, "__dict__") and not isinstance(first, str | bytes | int):
            return any_differ(vars(first).values(), vars(second).values())
        has_equality = any("__eq__" in vars(kind) for kind in type(first).__mro__[:-1])
        return has_equality and (first != second) is True
    first, second = np.asarray(first), np.asarray(second)
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return True
    if first.dtype.hasobject:
        return any_differ(first.ravel().tolist(), second.ravel().tolist())
    if first.dtype.names:  # whose padding holds anything
        return any(_differ(first[name], second[name], exact) for name in first.dtype.names)
    if first.dtype.kind not in "fc":
        return bool(first.tobytes() != second.tobytes())
    rounding = 0 if exact else min(100 * float(np.finfo(first.dtype).eps), 0.01)
    scale = float(np.abs(first[np.isfinite(first)]).max(initial=0))
    return not np.allclose(first, second, rtol=0, atol=rounding * scale, equal_nan=True)
