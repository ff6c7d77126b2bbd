"""Refuses a split whose parts have data in common, by tracing each part back to the stored rows."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from stoker.arrays import Ints
from stoker.query.runs import Runs
from stoker.query.step import Step
from stoker.steps.crop.step import Crop
from stoker.steps.mix.step import Mix
from stoker.steps.pack.step import Pack
from stoker.steps.stored import Stored
from stoker.steps.window import Window

_REPEATED = (
    "rows that the table holds more than once would be in several parts",
    "Split first, and repeat or pair the rows of each part. by='_index' keeps copies together",
)
_CAUSES_AND_REMEDIES: dict[type[Step], tuple[str, str]] = {
    Window: (
        "windows in different parts would overlap",
        "To keep each series in one part, pass by='_segment', or the by= that .window got. Or cut "
        "a series in two with .subset before .window",
    ),
    Crop: (
        "crops of one row would be in several parts",
        "Split before .crop, or pass by='_index' to keep them together",
    ),
    Pack: ("pieces of one document would be in several parts", "Split before .pack"),
    Mix: (
        "rows that the mixture repeats would be in several parts",
        "Split each source before mixing",
    ),
}


def refuse_leaks(step: Step, parts: Sequence[Ints], *, grouped: bool) -> None:
    """Raise if any row of any step goes into two parts. `grouped` is for a split by a field."""
    uses = defaultdict(list)  # a source may be reached several times, as in `concat([t, t])`
    traced = list(_trace(step, [Runs.of(rows) for rows in parts], grouped))
    for stored, used in traced if len(traced) > 1 else ():
        uses[_data_of(stored)].append(used)
    for each in uses.values():
        if len(each) > 1 and _overlap([Runs.union(part) for part in zip(*each, strict=True)]):
            raise _leak(*_REPEATED)


def _data_of(stored: Stored) -> Hashable:
    """Files that are opened twice in the same way hold the same rows."""
    paths = stored.source.segments.paths
    return (repr(stored.options), *paths) if paths[0] else stored.source


def _trace(step: Step, parts: list[Runs], grouped: bool) -> Iterator[tuple[Stored, list[Runs]]]:
    """Yield each first step with the rows that each part takes from it."""
    if isinstance(step, Stored):
        yield step, parts
    by_input = zip(*map(step.rows_behind, parts), strict=True)
    for inner, used in zip(step.inputs, by_input, strict=True):
        is_unchanged = all(new is old for new, old in zip(used, parts, strict=True))
        if is_unchanged or not _overlap(used):
            yield from _trace(inner, list(used), grouped)
        # Tiles have no value in common, and a field that divides them stands for a region.
        elif not (grouped and isinstance(step, Crop) and step.is_tiling):
            raise _leak(*_CAUSES_AND_REMEDIES.get(type(step), _REPEATED))


def _overlap(parts: Sequence[Runs]) -> bool:
    return Runs.union(parts).count < sum(part.count for part in parts)


def _leak(cause: str, remedy: str) -> ValueError:
    return ValueError(f"this split would leak, as {cause}. {remedy}.")
