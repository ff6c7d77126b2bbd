"""Splits a transform into parts: those with an operation, and those that must run as Python."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from stoker.errors import NoFastPath
from stoker.media.image.operations import registry
from stoker.media.image.operations.operation import Operation
from stoker.steps.transform.ties import Behaviour, tied_among
from stoker.steps.transform.views import Views, views_of
from stoker.usercode.effects import Dependencies, prove_pure


@dataclass(frozen=True)
class TransformPart:
    """Transforms that run in turn: as an `operation`, as `views`, or else as Python.

    Attributes:
        pipelines: The parts of each call that `views` makes.
        obstacle: Why it has no operation.
        behaviours: What is known of its transforms, and of those in its pipelines.
    """

    transforms: tuple[Any, ...]
    operation: Operation | None = None
    views: Views | None = None
    pipelines: tuple[list["TransformPart"], ...] = ()
    obstacle: str = ""
    behaviours: tuple[Behaviour, ...] = ()

    @property
    def name(self) -> str:
        return ", ".join(map(registry.name_of, self.transforms))

    @property
    def runs_as_python(self) -> bool:
        return self.operation is None and self.views is None

    @property
    def is_pure(self) -> bool:
        return all(behaviour.dependencies for behaviour in self.behaviours)


def as_one_part(transform: Any, obstacle: str) -> list[TransformPart]:
    return [TransformPart((transform,), obstacle=obstacle)]


def split(transforms: Iterable[Any], takes_views: bool = True) -> list[TransformPart]:
    """Return the parts of transforms that run in turn.

    All from the first transform that is tied to another up to the last become one part.
    """
    parts = _single_parts(transforms, takes_views)
    tied = tied_among(_behaviours_in(parts))
    numbers = [number for number, part in enumerate(parts) if not tied.isdisjoint(part.behaviours)]
    if not numbers:
        return parts
    start, stop = numbers[0], numbers[-1] + 1
    together = TransformPart(
        tuple(transform for part in parts[start:stop] for transform in part.transforms),
        obstacle="they may share state or a seed, and so run together for each sample",
        behaviours=_behaviours_in(parts[start:stop]),
    )
    return [*parts[:start], together, *parts[stop:]]


def are_tied(pipelines: Iterable[Iterable[Any]]) -> bool:
    """Whether transforms of different pipelines, such as for images and labels, may interact."""
    behaviours = [_behaviours_in(_single_parts(pipeline, True)) for pipeline in pipelines]
    tied = tied_among([behaviour for pipeline in behaviours for behaviour in pipeline])
    return sum(not tied.isdisjoint(pipeline) for pipeline in behaviours) > 1


def transforms_in(parts: Iterable[TransformPart]) -> Iterator[Any]:
    """Yield all single transforms, also those inside views and parts that are left whole."""
    for part in parts:
        for whole in [each for each, _ in part.views.calls] if part.views else part.transforms:
            yield from registry.flattened(whole)


def _single_parts(transforms: Iterable[Any], takes_views: bool) -> list[TransformPart]:
    return [_part(each, takes_views) for whole in transforms for each in registry.flattened(whole)]


def _behaviours_in(parts: Iterable[TransformPart]) -> tuple[Behaviour, ...]:
    return tuple(behaviour for part in parts for behaviour in part.behaviours)


def _part(transform: Any, takes_views: bool) -> TransformPart:
    try:
        operation = registry.operation_for(transform)
    except NoFastPath as obstacle:
        if takes_views and (part := _as_views(transform, str(obstacle))):
            return part
        behaviour = Behaviour(transform, prove_pure(transform))
        return TransformPart((transform,), obstacle=str(obstacle), behaviours=(behaviour,))
    dependencies = Dependencies(variables=False, generators=operation.is_random)
    behaviour = Behaviour(transform, dependencies, is_fused=True)
    return TransformPart((transform,), operation, behaviours=(behaviour,))


def _as_views(transform: Any, obstacle: str) -> TransformPart | None:
    if (views := views_of(transform)) is None:
        return None
    pipelines = tuple(_single_parts([each], True) for each, _ in views.calls)
    if _may_alter_shared(views, pipelines):
        return None
    # Which calls it makes was found with the values that its variables have now.
    caller = Behaviour(transform, Dependencies(variables=True, generators=False))
    behaviours = (caller, *(each for parts in pipelines for each in _behaviours_in(parts)))
    return TransformPart((transform,), None, views, pipelines, obstacle, behaviours)


def _may_alter_shared(views: Views, pipelines: Iterable[list[TransformPart]]) -> bool:
    """Whether a view may change, in place, an image that another view is or is made from."""
    uses = Counter([*(source for _, source in views.calls), *views.used()])
    return any(
        uses[source] > 1 and (not first.operation or getattr(first.transforms[0], "inplace", False))
        for (_, source), parts in zip(views.calls, pipelines, strict=True)
        for first in parts[:1]
    )
