"""Runs a transform on a batch: its known parts as kernels, and the others as Python.

What a Python part returns is known only once it has run, so only then is it decided which of the
later parts can run as kernels. That depends on the sample's own form, never on its batch.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from itertools import groupby
from typing import Any

import numpy as np
import torch

from stoker.batch import generators
from stoker.media.image.operations.casts import Convert, Pointwise
from stoker.media.image.operations.operation import Size
from stoker.media.image.operations.registry import Composed, is_random, name_of
from stoker.media.image.pixels import Form, as_kind, form_of
from stoker.steps.transform.parts import TransformPart, split, transforms_in
from stoker.steps.transform.stretches import (
    Forms,
    Input,
    Result,
    RowContext,
    Stretch,
    fit_stretch,
    items_of,
)
from stoker.usercode import local_generators

Sample = tuple[Any, ...]  # a Python object for each field
_MOST_GROWTH = 2  # a cached image may have this many times the pixels of the decoded one


class Program:
    """The parts of a transform, and the stretches of them that have been fitted to forms so far."""

    def __init__(self, parts: list[TransformPart]) -> None:
        self.parts = parts
        self._stretches: dict[tuple[int, Forms], Stretch] = {}
        self._views = {
            number: [Program(split([transform])) for transform, _ in part.views.calls]
            for number, part in enumerate(parts)
            if part.views is not None
        }

    def stretch(self, start: int, forms: Forms, stop: int | None = None) -> Stretch:
        """Return the longest stretch from the part `start` on, or only up to `stop`."""
        if stop is not None:
            return fit_stretch(self.parts[:stop], start, forms)
        if (start, forms) not in self._stretches:
            self._stretches[start, forms] = fit_stretch(self.parts, start, forms)
        return self._stretches[start, forms]

    def head_to_keep(self, form: Form, size: Size) -> Stretch:
        """Return the deterministic parts at the start whose result is worth caching."""
        best = self.stretch(0, (form,), 0)
        for stop in range(1, self.stretch(0, (form,)).stop + 1):
            head = self.stretch(0, (form,), stop)
            last = head.operation.operations[-1]
            if (
                last.is_random
                or isinstance(last, Pointwise | Convert)
                or head.forms[0].dtype != np.uint8
            ):
                break
            if math.prod(head.operation.size_after(size) or size) <= _MOST_GROWTH * math.prod(size):
                best = head
        return best

    def first_random(self) -> str | None:
        """Return the name of the first part that is known to be random, or None."""
        drawing = [part.name for part in self.parts if part.operation and part.operation.is_random]
        named = [name_of(each) for each in transforms_in(self.parts) if is_random(each)]
        inner = [each.first_random() for programs in self._views.values() for each in programs]
        return next(filter(None, [*named, *drawing, *inner]), None)

    def signature(self, with_ids: bool = True) -> str:
        """Describe the known parts by their options and, if `with_ids`, the others by `id`."""
        words = [
            repr(part.operation or [*map(id, part.transforms * with_ids)]) for part in self.parts
        ]
        inner = [each.signature(with_ids) for programs in self._views.values() for each in programs]
        views = [(p.views.structure, [n for _, n in p.views.calls]) for p in self.parts if p.views]
        return " ".join([*words, *inner, repr(views)])

    def runs_python(self, forms: Forms | None) -> bool:
        """Whether any part runs as Python, for inputs of these forms."""
        if forms is None:
            return bool(self.parts)
        stretch = self.stretch(0, forms)
        if stretch.stop != len(self.parts) - 1 or stretch.stop not in self._views:
            return stretch.stop < len(self.parts)
        results = [stretch.forms]
        for program, source in self._calls(stretch.stop):
            if program._views or program.runs_python(results[source]):
                return True
            results.append(program.stretch(0, results[source]).forms)
        return False

    def describe(self, forms: Forms | None) -> str:
        """List the parts and how each runs. Known parts after Python are assumed to be fused."""
        first = None if forms is None else self.stretch(0, forms)
        ways = []
        for number, part in enumerate(self.parts):
            at_first = first is not None and number == first.stop
            if number in self._views:
                given = first.forms if first and at_first else None
                inner = [
                    each.describe(None if source else given) for each, source in self._calls(number)
                ]
                ways.append(f"as views: [{'], ['.join(inner)}]")
            elif part.operation is None or at_first:
                ways.append(
                    f"in Python, since {first.obstacle if first and at_first else part.obstacle}"
                )
            else:
                ways.append("fused")
        runs = groupby(zip(ways, self.parts, strict=True), lambda pair: pair[0])
        return "; ".join(f"{', '.join(part.name for _, part in run)} {way}" for way, run in runs)

    def run(self, inputs: Sequence[Input], rows: RowContext, start: int = 0) -> list[Result]:
        """Run the parts from `start` on, with one draw for all fields of a row."""
        stretch = self.stretch(start, tuple(each.form for each in inputs))
        keyed = rows.keyed(start)
        results: list[Result] = [each.through(stretch, keyed) for each in inputs]
        if stretch.stop == len(self.parts):
            return results
        if stretch.stop in self._views:
            samples = self._run_views(stretch.stop, results[0], rows)
        else:
            samples = self._call(
                stretch.stop, list(zip(*map(items_of, results), strict=True)), rows
            )
        return self.resume(samples, rows, stretch.stop + 1)

    def resume(self, samples: list[Sample], rows: RowContext, start: int = 0) -> list[Result]:
        """Like `run`, for samples that are Python objects. There must be at least one."""
        if start == len(self.parts):
            return [list(column) for column in zip(*samples, strict=True)]
        by_forms: dict[tuple[Form | None, ...], list[int]] = {}
        is_known = self.parts[start].operation is not None or start in self._views
        for place, sample in enumerate(samples):
            by_forms.setdefault(tuple(map(form_of, sample)) if is_known else (None,), []).append(
                place
            )
        if len(by_forms) > 1:
            merged: list[Any] = [None] * len(samples)
            for places in by_forms.values():
                results = self.resume([samples[p] for p in places], rows[np.array(places)], start)
                for place, *items in zip(places, *map(items_of, results), strict=True):
                    merged[place] = items
            return self.resume(merged, rows, len(self.parts))
        [found] = by_forms
        forms = tuple(form for form in found if form is not None)
        if forms == found and (start in self._views or self.stretch(start, forms).stop > start):
            return self.run(list(map(Input.of, zip(*samples, strict=True), forms)), rows, start)
        return self.resume(self._call(start, samples, rows), rows, start + 1)

    def _calls(self, number: int) -> list[tuple["Program", int]]:
        """Return each call in a multi-view part: its program, and the number of its input."""
        views = self.parts[number].views
        assert views is not None
        return list(zip(self._views[number], (source for _, source in views.calls), strict=True))

    def _run_views(self, number: int, images: Result, rows: RowContext) -> list[Sample]:
        results, views, rows = [images], self.parts[number].views, rows.keyed(number + 1)
        assert views is not None
        for call, (program, source) in enumerate(self._calls(number), 1):
            given, own = results[source], rows.keyed(call)
            if isinstance(given, list):
                results += program.resume([(item,) for item in given], own)
            else:
                results += program.run([Input(given)], own)
        used = views.used()
        columns = [
            items_of(r) if n in used else [None] * len(rows.keys) for n, r in enumerate(results)
        ]
        return [(views.arranged(row),) for row in zip(*columns, strict=True)]

    def _call(self, number: int, samples: list[Sample], rows: RowContext) -> list[Sample]:
        """Call a part as Python, on each sample."""
        transforms, results = self.parts[number].transforms, []
        replay = None
        replays = rows.frames is not None or len(samples[0]) > 1
        # They are looked for in each batch that needs them, since a transform may make new ones.
        find_generators = cache(partial(local_generators.reached_by, transforms))

        def new_replay() -> generators.Replay:
            return generators.Replay(find_generators())

        with generators.Replay.lock() if replays else nullcontext():
            for index, sample in enumerate(samples):
                try:
                    if rows.frames is not None:
                        replay = replay if replay and rows.frames[index] else new_replay()
                        replay.rewind()
                    if len(sample) == 1:
                        results.append((Composed(transforms)(sample[0]),))
                    else:
                        results.append(_call_with_one_draw(transforms, sample, new_replay))
                except Exception as error:
                    rows.on_error(error, int(rows.places[index]), sample[0])
                    raise
        return results


def _call_together(transform: Any, sample: Sample) -> Any:
    try:
        return transform(*sample)
    except TypeError as error:
        if "positional argument" not in str(error):
            raise
        raise TypeError(
            f"{name_of(transform)} runs as Python here, and takes one image alone, so masks and "
            "boxes cannot follow it. If it only changes colours, give it a .transform of its own, "
            "without masks= and boxes=. Otherwise use a transform of torchvision's v2, or a "
            "function that takes and returns all the fields."
        ) from error


def _call_with_one_draw(
    transforms: tuple[Any, ...], sample: Sample, new_replay: Callable[[], generators.Replay]
) -> Sample:
    """Call transforms on several fields: on all at once if they can take that, or else on each."""
    kinds = [form and form.kind for form in map(form_of, sample)]
    if {"mask", "boxes"} & set(kinds):
        # Of several plain tensors, v2 would transform only the first.
        results = tuple(as_kind(x, "image") if type(x) is torch.Tensor else x for x in sample)
        for transform in transforms:
            results = _call_together(transform, results)
            if not isinstance(results, tuple | list) or len(results) != len(sample):
                raise TypeError(f"a transform of {len(sample)} fields must return as many values")
        return tuple(results)
    replay, found = new_replay(), []
    for item in sample:
        replay.rewind()
        found.append(Composed(transforms)(item))
    return tuple(found)
