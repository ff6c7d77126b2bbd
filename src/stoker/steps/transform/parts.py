"""Splits a transform into parts: those with an operation, and those that must run as Python."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from stoker.errors import NoFastPath
from stoker.media.image.operations import registry
from stoker.media.image.operations.operation import Operation
from stoker.steps.transform.sharing import Footprint, footprint
from stoker.steps.transform.views import Views, views_of


@dataclass(frozen=True)
class TransformPart:
    """Transforms that run in turn. If they must run as Python, `obstacle` says why."""

    transforms: tuple[Any, ...]
    operation: Operation | None = None
    views: Views | None = None
    obstacle: str = ""

    @property
    def name(self) -> str:
        return ", ".join(map(registry.name_of, self.transforms))


def as_one_part(transform: Any, obstacle: str) -> list[TransformPart]:
    return [TransformPart((transform,), obstacle=obstacle)]


def split(transforms: Iterable[Any], takes_views: bool = True) -> list[TransformPart]:
    """Return the parts of transforms that run in turn."""
    parts = [_part(each, takes_views) for whole in transforms for each in registry.flattened(whole)]
    if all(part.operation for part in parts):
        return parts
    prints = [footprint_of(part) for part in parts]
    tied = [(a, b) for a, b in combinations(range(len(parts)), 2) if prints[a].meets(prints[b])]
    tied += [(number, len(parts) - 1) for number, each in enumerate(prints) if each.seeds]
    if not tied:
        return parts
    first, last = min(a for a, _ in tied), max(b for _, b in tied)
    together = tuple(each for part in parts[first : last + 1] for each in part.transforms)
    obstacle = "they share state or a seed, and so run together for each sample"
    return [*parts[:first], TransformPart(together, obstacle=obstacle), *parts[last + 1 :]]


def footprint_of(part: TransformPart) -> Footprint:
    """Return what a part can reach. A known transform changes nothing, but may be changed."""
    if part.operation is not None:
        return Footprint(set(map(id, part.transforms)))
    return footprint(part.transforms)


def _part(transform: Any, takes_views: bool) -> TransformPart:
    try:
        return TransformPart((transform,), registry.operation_for(transform))
    except NoFastPath as obstacle:
        views = views_of(transform) if takes_views else None
        if views is not None:
            pipelines = [split([each]) for each, _ in views.calls]
            views = None if _are_tied(pipelines) or _may_alter_shared(views, pipelines) else views
        return TransformPart((transform,), views=views, obstacle=str(obstacle))


def _may_alter_shared(views: Views, pipelines: list[list[TransformPart]]) -> bool:
    """Whether a view may change, in place, an image that another view is or is made from."""
    uses = Counter([*(source for _, source in views.calls), *views.used()])
    return any(
        uses[source] > 1 and (not first.operation or getattr(first.transforms[0], "inplace", False))
        for (_, source), parts in zip(views.calls, pipelines, strict=True)
        for first in parts[:1]
    )


def _are_tied(pipelines: list[list[TransformPart]]) -> bool:
    prints = [[footprint_of(part) for part in parts] for parts in pipelines]
    pairs = ((a, b) for first, second in combinations(prints, 2) for a in first for b in second)
    return any(a.meets(b) for a, b in pairs) or any(each.seeds for row in prints for each in row)


def transforms_in(parts: Iterable[TransformPart]) -> Iterator[Any]:
    """Yield all single transforms, also those inside views and parts that are left whole."""
    for part in parts:
        for whole in [each for each, _ in part.views.calls] if part.views else part.transforms:
            yield from registry.flattened(whole)
