"""Splits a transform into stages: those with an operation, and those that must run as Python."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any

from stoker.errors import NoFastPath
from stoker.media.image.operations import registry
from stoker.media.image.operations.containers import InTurn
from stoker.media.image.operations.operation import Operation
from stoker.steps.transform.ties import Behaviour, tied_among
from stoker.steps.transform.views import Views, views_of
from stoker.usercode.effects import Dependencies, prove_pure


@dataclass(frozen=True)
class Stage:
    """Transforms that run in turn: as an `operation`, as `views`, or else as Python.

    Attributes:
        pipelines: The stages of each call that `views` makes.
        obstacle: Why it has no operation.
        behaviours: What is known of its transforms, and of those in its pipelines.
    """

    transforms: tuple[Any, ...]
    operation: Operation | None = None
    views: Views | None = None
    pipelines: tuple[list["Stage"], ...] = ()
    obstacle: str = ""
    behaviours: tuple[Behaviour, ...] = ()

    @property
    def flattened(self) -> list[Any]:
        return list(registry.flattened(registry.Composed(self.transforms)))

    @property
    def name(self) -> str:
        return ", ".join(map(registry.name_of, self.flattened))

    @property
    def runs_as_python(self) -> bool:
        return self.operation is None and self.views is None

    @property
    def is_pure(self) -> bool:
        return all(behaviour.dependencies for behaviour in self.behaviours)


def as_one_stage(transform: Any, obstacle: str) -> list[Stage]:
    return [Stage((transform,), obstacle=obstacle)]


def split(transforms: Sequence[Any], takes_views: bool = True) -> list[Stage]:
    """Return the stages of transforms that run in turn.

    All from the first transform that is tied to another up to the last become one stage.
    """
    if not registry.pillow_is_as_shipped():
        return [Stage(tuple(transforms), obstacle="Pillow has code that was replaced")]
    stages = _single_stages(transforms, takes_views)
    tied = tied_among(_behaviours_in(stages), _containers_in(transforms))
    numbers = [
        number for number, stage in enumerate(stages) if not tied.isdisjoint(stage.behaviours)
    ]
    if not numbers:
        return stages
    start, stop = numbers[0], numbers[-1] + 1
    if (start, stop) != (0, len(stages)):  # else they stay in their containers, which may change
        transforms = [transform for stage in stages[start:stop] for transform in stage.transforms]
    together = Stage(
        tuple(transforms),
        obstacle="they may share state or a seed, and so run together for each sample",
        behaviours=_behaviours_in(stages[start:stop]),
    )
    return [*stages[:start], together, *stages[stop:]]


def are_tied(pipelines: Sequence[Sequence[Any]]) -> bool:
    """Whether transforms of different pipelines, such as for images and labels, may interact."""
    behaviours = [_behaviours_in(_single_stages(pipeline, True)) for pipeline in pipelines]
    tied = tied_among([*chain(*behaviours)], _containers_in(chain(*pipelines)))
    return sum(not tied.isdisjoint(pipeline) for pipeline in behaviours) > 1


def transforms_in(stages: Iterable[Stage]) -> Iterator[Any]:
    """Yield all single transforms, also those inside views and stages that are left whole."""
    for stage in stages:
        for whole in [each for each, _ in stage.views.calls] if stage.views else stage.transforms:
            yield from registry.flattened(whole)


def expects_pil(stages: Iterable[Stage]) -> bool:
    """Whether they show that they are written for PIL images, by making tensors of them."""
    return any(registry.name_of(each).endswith("ToTensor") for each in transforms_in(stages))


def known_ending(transform: Any) -> Operation:
    """Return the operations after the last part that has none, which say most about sizes."""
    operations = (stage.operation for stage in reversed(_single_stages([transform], False)))
    return InTurn(tuple(filter(None, takewhile(bool, operations)))[::-1])


def _single_stages(transforms: Iterable[Any], takes_views: bool) -> list[Stage]:
    return [_stage(each, takes_views) for whole in transforms for each in registry.flattened(whole)]


def _containers_in(transforms: Iterable[Any]) -> Iterator[Any]:
    return chain.from_iterable(map(registry.containers_in, transforms))


def _behaviours_in(stages: Iterable[Stage]) -> tuple[Behaviour, ...]:
    return tuple(behaviour for stage in stages for behaviour in stage.behaviours)


def _stage(transform: Any, takes_views: bool) -> Stage:
    try:
        operation = registry.operation_for(transform)
    except NoFastPath as obstacle:
        if takes_views and (stage := _as_views(transform, str(obstacle))):
            return stage
        behaviour = Behaviour(transform, prove_pure(transform))
        return Stage((transform,), obstacle=str(obstacle), behaviours=(behaviour,))
    dependencies = Dependencies(variables=False, generators=operation.is_random)
    behaviour = Behaviour(transform, dependencies, is_fused=True)
    return Stage((transform,), operation, behaviours=(behaviour,))


def _as_views(transform: Any, obstacle: str) -> Stage | None:
    if (views := views_of(transform)) is None:
        return None
    pipelines = tuple(_single_stages([each], True) for each, _ in views.calls)
    if _may_alter_shared(views, pipelines):
        return None
    # Which calls it makes was found with the values that its variables have now.
    caller = Behaviour(transform, Dependencies(variables=True, generators=False))
    behaviours = (caller, *(each for stages in pipelines for each in _behaviours_in(stages)))
    return Stage((transform,), None, views, pipelines, obstacle, behaviours)


def _may_alter_shared(views: Views, pipelines: Iterable[list[Stage]]) -> bool:
    """Whether a view may change, in place, an image that another view is or is made from."""
    uses = Counter([*(source for _, source in views.calls), *views.used()])
    return any(
        uses[source] > 1 and (not first.operation or getattr(first.transforms[0], "inplace", False))
        for (_, source), stages in zip(views.calls, pipelines, strict=True)
        for first in stages[:1]
    )
