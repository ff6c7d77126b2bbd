"""Runs a transform on a batch: its known stages as kernels, and the others as Python.

What a Python stage returns is known only once it has run, so only then is it decided which of the
later stages can run as kernels. That depends on the sample's own form, never on its batch.
"""

import math
from collections.abc import Sequence
from itertools import groupby, takewhile
from typing import Any

import numpy as np

from stoker.arrays import ints
from stoker.media.image.bounding_boxes import BoundingBoxes
from stoker.media.image.operations.casts import can_be_kept
from stoker.media.image.operations.operation import Size
from stoker.media.image.operations.registry import is_random, name_of
from stoker.media.image.operations.resizes import Resize
from stoker.media.image.pixels import Form, form_of
from stoker.steps.transform.labels import IMAGES_ALONE, Roles, Sample, entries_at
from stoker.steps.transform.python_calls import call_on_each, copied, passed_on
from stoker.steps.transform.stages import Stage, transforms_in
from stoker.steps.transform.stretches import (
    Forms,
    Input,
    Result,
    RowContext,
    Stretch,
    fit_stretch,
    items_of,
)

_MOST_GROWTH = 2  # a cached image may have this many times the pixels of the decoded one


class Program:
    """The stages of a transform, and the stretches of them that were fitted to forms so far."""

    def __init__(self, stages: list[Stage], roles: Roles = IMAGES_ALONE) -> None:
        self.stages, self.roles = stages, roles
        self._stretches: dict[tuple[int, Forms], Stretch] = {}
        self._views = {
            number: list(map(Program, stage.pipelines))
            for number, stage in enumerate(stages)
            if stage.views is not None
        }

    def stretch(self, start: int, forms: Forms, stop: int | None = None) -> Stretch:
        """Return the longest stretch from the stage `start` on, or only up to `stop`."""
        if stop is not None:
            return fit_stretch(self.stages[:stop], start, forms)
        if (start, forms) not in self._stretches:
            self._stretches[start, forms] = fit_stretch(self.stages, start, forms)
        return self._stretches[start, forms]

    def head_to_keep(self, form: Form, size: Size) -> Stretch:
        """Return the deterministic stages at the start whose result is worth caching."""
        best = self.stretch(0, (form,), 0)
        for stop in range(1, self.stretch(0, (form,)).stop + 1):
            head = self.stretch(0, (form,), stop)
            if not can_be_kept(head.operation.operations[-1]) or head.forms[0].dtype != np.uint8:
                break
            if math.prod(head.operation.size_after(size) or size) <= _MOST_GROWTH * math.prod(size):
                best = head
        return best

    def starts_with_one_size(self) -> bool:
        """Whether its first stage resizes all images, and so their masks, to one size."""
        first = self.stages[0].operation if self.stages else None
        return isinstance(first, Resize) and first.size is not None

    def first_random(self) -> str | None:
        """Return the name of the first stage that is known to be random, or None."""
        drawing = [
            stage.name for stage in self.stages if stage.operation and stage.operation.is_random
        ]
        named = [name_of(each) for each in transforms_in(self.stages) if is_random(each)]
        inner = [each.first_random() for programs in self._views.values() for each in programs]
        return next(filter(None, [*named, *drawing, *inner]), None)

    def signature(self, with_ids: bool = True) -> str:
        """Describe the known stages by their options and, if `with_ids`, the others by `id`."""
        words = [
            repr(stage.operation or [*map(id, stage.flattened * with_ids)]) for stage in self.stages
        ]
        inner = [each.signature(with_ids) for programs in self._views.values() for each in programs]
        views = [(p.views.structure, [n for _, n in p.views.calls]) for p in self.stages if p.views]
        return " ".join([*words, *inner, repr(views)])

    def runs_python(self, forms: Forms | None) -> bool:
        """Whether any stage runs as Python, for inputs of these forms."""
        if forms is None:
            return bool(self.stages)
        stretch = self.stretch(0, forms)
        if stretch.stop != len(self.stages) - 1 or stretch.stop not in self._views:
            return stretch.stop < len(self.stages)
        results = [stretch.forms]
        for program, source in self._calls(stretch.stop):
            if program._views or program.runs_python(results[source]):
                return True
            results.append(program.stretch(0, results[source]).forms)
        return False

    def describe(self, forms: Forms | None) -> str:
        """List the stages and how each runs. A known one is fused unless a stretch stops there."""
        first = None if forms is None else self.stretch(0, forms)
        obstacles = {each.stop: each.obstacle for each in [*self._stretches.values()]}
        ways = []
        for number, stage in enumerate(self.stages):
            at_first = first is not None and number == first.stop
            if number in self._views:
                given = first.forms if first and at_first else None
                inner = [
                    each.describe(None if source else given) for each, source in self._calls(number)
                ]
                ways.append(f"as views: [{'], ['.join(inner)}]")
            elif stage.operation is None or number in obstacles:
                ways.append(f"in Python, since {obstacles.get(number, stage.obstacle)}")
            else:
                ways.append("fused")
        runs = groupby(zip(ways, self.stages, strict=True), lambda pair: pair[0])
        return "; ".join(f"{', '.join(stage.name for _, stage in run)} {way}" for way, run in runs)

    def run(
        self, inputs: Sequence[Input], rows: RowContext, labels: Sequence[list[Any]] = ()
    ) -> list[Result]:
        """Run all stages, with one draw for all fields of a row. `labels` are the last fields."""
        results, stop = self._run_kernels(0, inputs, labels, rows)
        return (
            results if stop == len(self.stages) else self.resume(_samples_of(results), rows, stop)
        )

    def resume(self, samples: list[Sample], rows: RowContext, start: int = 0) -> list[Result]:
        """Like `run`, for samples that are Python objects. There must be at least one.

        Samples of different forms go different ways, but meet again at each Python stage, which so
        gets them in their order.
        """
        samples = samples.copy()
        next_stages = np.full(len(samples), start)
        for number in range(start, len(self.stages)):
            groups: dict[Forms | None, list[int]] = {}
            for index in np.flatnonzero(next_stages == number).tolist():
                groups.setdefault(self._forms_for_kernels(number, samples[index]), []).append(index)
            for forms, indices in groups.items():
                group = [samples[index] for index in indices]
                if forms is None:
                    results, stop = self._run_python(number, group, rows[ints(indices)])
                else:
                    columns = [list(column) for column in zip(*group, strict=True)]
                    inputs, labels = list(map(Input.of, columns, forms)), columns[len(forms) :]
                    results, stop = self._run_kernels(number, inputs, labels, rows[ints(indices)])
                if stop == len(self.stages) and len(group) == len(samples):
                    return results
                for index, sample in zip(indices, _samples_of(results), strict=True):
                    samples[index] = sample
                next_stages[indices] = stop
        return _columns_of(samples)

    def _forms_for_kernels(self, number: int, sample: Sample) -> Forms | None:
        """Return a sample's forms, or None if the stage of this number must take it as Python."""
        if self.stages[number].runs_as_python:
            return None
        sample = sample[: len(sample) - len(self.roles.labels)]
        forms = tuple(form for form in map(form_of, sample) if form is not None)
        if len(forms) < len(sample):
            return None
        return forms if number in self._views or self.stretch(number, forms).stop > number else None

    def _run_kernels(
        self, start: int, inputs: Sequence[Input], labels: Sequence[list[Any]], rows: RowContext
    ) -> tuple[list[Result], int]:
        """Run a stretch and any views after it. Return the results and the next stage's number."""
        stretch = self.stretch(start, tuple(each.form for each in inputs))
        results = stretch.run(inputs, rows.keyed(start))
        kept = boxes.kept() if isinstance(boxes := results[-1], BoundingBoxes) else None
        results += [each if kept is None else list(map(entries_at, each, kept)) for each in labels]
        if stretch.stop in self._views:
            return [self._run_views(stretch.stop, results[0], rows)], stretch.stop + 1
        return results, stretch.stop

    def _run_python(
        self, start: int, samples: list[Sample], rows: RowContext
    ) -> tuple[list[Result], int]:
        """Run a stage as Python, or several unknown ones in turn. Return as `_run_kernels`."""
        unknown = list(takewhile(lambda stage: stage.runs_as_python, self.stages[start:]))
        stages = unknown or [self.stages[start]]
        stop = start + len(stages)
        transforms = tuple(transform for stage in stages for transform in stage.transforms)
        # Under PyTorch the next stage would be done with a result before this one could reuse it.
        if stop < len(self.stages) and not all(stage.is_pure for stage in stages):
            transforms += (copied,)
        elif stop < len(self.stages) and (self.roles.masks or self.roles.boxes):
            transforms += (passed_on,)
        return _columns_of(call_on_each(transforms, samples, rows, self.roles)), stop

    def _calls(self, number: int) -> list[tuple["Program", int]]:
        """Return each call in a multi-view stage: its program, and the number of its input."""
        views = self.stages[number].views
        assert views is not None
        return list(zip(self._views[number], (source for _, source in views.calls), strict=True))

    def _run_views(self, number: int, images: Result, rows: RowContext) -> list[Any]:
        views = self.stages[number].views
        assert views is not None
        rows = rows.keyed(number + 1)
        results = [images]
        for call, (program, source) in enumerate(self._calls(number), 1):
            given = results[source]
            if isinstance(given, list):
                results += program.resume(_samples_of([given]), rows.keyed(call))
            else:
                results += program.run([Input(given)], rows.keyed(call))
        used = views.used()
        columns = [
            items_of(result) if call in used else [None] * len(rows.keys)
            for call, result in enumerate(results)
        ]
        return [views.arranged(row) for row in zip(*columns, strict=True)]


def _samples_of(results: list[Result]) -> list[Sample]:
    return list(zip(*map(items_of, results), strict=True))


def _columns_of(samples: list[Sample]) -> list[Result]:
    return [list(column) for column in zip(*samples, strict=True)]
