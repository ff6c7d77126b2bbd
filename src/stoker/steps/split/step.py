"""`split`: assigns the rows of a table to parts, at random."""

import math
import operator
from collections.abc import Sequence

import numpy as np

from stoker.arrays import Ints, groups, ints, offsets_of
from stoker.batch import keys
from stoker.errors import DataError
from stoker.query.groups import group_numbers, number_values
from stoker.query.plan import read_field
from stoker.query.step import Step
from stoker.steps.split.leaks import refuse_leaks
from stoker.steps.stored import Stored
from stoker.steps.window import Window


def split(
    step: Step, sizes: Sequence[float], seed: int, by: Sequence[str], stratify: Sequence[str]
) -> list[Ints]:
    """Return each part's rows in the table's order.

    Rows that agree in the fields `by` stay together, and each part gets its share of each class
    of the fields `stratify`. Either may be empty.
    """
    length = step.schema.length
    key = keys.key_of("split", operator.index(seed))
    # A row's place is that of its group in a random order. Without `by`, each row is a group.
    numbers = _groups(step, by) if by else np.arange(length)
    count = int(numbers.max(initial=-1)) + 1
    positions = keys.permute(key, count, np.arange(count))[numbers]
    if stratify and by:
        parts = _stratify_groups(sizes, positions, _classes(step, stratify), by)
    elif stratify:
        parts = _stratify_rows(_counts(sizes, length), positions, _classes(step, stratify), key)
    else:
        rows = np.bincount(positions, minlength=count)
        bounds = _bounds(sizes, rows, by) if by else offsets_of(_counts(sizes, length))
        parts = np.searchsorted(bounds, positions, "right") - 1
    members = [np.flatnonzero(parts == number) for number in range(len(sizes))]
    refuse_leaks(step, members, grouped=bool(by))
    return members


def _are_counts(sizes: Sequence[float]) -> bool:
    return all(isinstance(size, int | np.integer) for size in sizes)


def _counts(sizes: Sequence[float], length: int) -> list[int]:
    """The rows in each part, rounded as `torch.utils.data.random_split` does."""
    if len(sizes) and min(sizes) >= 0:
        if _are_counts(sizes) and sum(sizes) == length:
            return [int(size) for size in sizes]
        if math.isclose(sum(sizes), 1):
            counts = [math.floor(length * size) for size in sizes]
            nonzero = [number for number, size in enumerate(sizes) if size]
            for extra in range(length - sum(counts)):
                counts[nonzero[extra % len(nonzero)]] += 1
            return counts
    raise ValueError(
        f"sizes must be fractions that sum to 1 or counts that sum to {length}: {sizes}"
    )


def _groups(step: Step, by: Sequence[str]) -> Ints:
    name, *others = by
    if not others and name in ("_segment", "_file", "_stem"):
        if all(_keeps_hidden_field(part, name) for part in step.walk()):
            edges = np.unique(step.edges("segments"))
            return np.repeat(number_values(read_field(step, name, edges[:-1])), np.diff(edges))
    return group_numbers(step, by)


def _keeps_hidden_field(step: Step, name: str) -> bool:
    """Whether a hidden field is still the one that names a segment, for which one row then tells.

    Tar shards have a `_stem` of their own, a step can make a field of any name, and the segments
    of a window by a field run across files.
    """
    stored = isinstance(step, Stored) and name in step.source.fields
    regrouped = isinstance(step, Window) and bool(step.by)
    return name in step.schema.hidden and not stored and not regrouped


def _bounds(sizes: Sequence[float], rows: Ints, by: Sequence[str]) -> Ints:
    """Cuts between shuffled values, given their numbers of rows, nearest to the wanted sizes."""
    ends = offsets_of(rows)
    if _are_counts(sizes) and sum(sizes) == len(rows) != 1:
        return offsets_of(_counts(sizes, len(rows)))
    needed = offsets_of([size > 0 for size in sizes])
    if needed[-1] > len(rows):
        message = f"its {len(rows)} distinct values cannot fill {needed[-1]} parts."
        raise DataError(f"{message} Split by a field with more values.", field=by[0])
    bounds = [0]
    for number, goal in enumerate(offsets_of(_counts(sizes, int(ends[-1])))[1:]):
        least = bounds[-1] + (sizes[number] > 0)
        most = len(rows) - (needed[-1] - needed[number + 1])
        nearest = min(max(int(np.abs(ends - goal).argmin()), least), most)
        bounds.append(nearest if sizes[number] > 0 else bounds[-1])
    return np.array(bounds)


def _classes(step: Step, stratify: Sequence[str]) -> Ints:
    classes = group_numbers(step, stratify)
    count = int(classes.max(initial=-1)) + 1
    if count > max(len(classes) // 2, 100):
        message = f"it has {count:,} values in {len(classes):,} rows, so they are no classes."
        raise DataError(f"{message} Stratify by bins of it, made in .map.", field=stratify[0])
    return classes


def _stratify_rows(counts: list[int], positions: Ints, classes: Ints, key: np.uint64) -> Ints:
    """Return each row's part. A part has exactly its count, and each class to within one row."""
    class_sizes = np.bincount(classes)
    # Python's ints, since the product may not fit 64 bits.
    shares = ints(np.outer(class_sizes.astype(object), counts) // max(len(classes), 1))
    lacking, spare = ints(counts) - shares.sum(axis=0), class_sizes - shares.sum(axis=1)
    # Rounding down leaves each class a few rows. Giving them to the parts that lack the most
    # always comes out even (Gale and Ryser). The order is random, so that no class is favoured.
    for number in keys.permute(key, len(spare), np.arange(len(spare))).tolist():
        neediest = np.argsort(-lacking, kind="stable")[: spare[number]]
        shares[number, neediest] += 1
        lacking[neediest] -= 1
    parts = np.empty(len(classes), np.int64)
    part_numbers = np.tile(np.arange(len(counts)), len(shares))
    parts[np.lexsort((positions, classes))] = np.repeat(part_numbers, shares.ravel())
    return parts


def _stratify_groups(
    sizes: Sequence[float], positions: Ints, classes: Ints, by: Sequence[str]
) -> Ints:
    """Return each row's part, with groups kept whole. A group counts for its commonest class."""
    rows = np.bincount(positions)
    _bounds(sizes, rows, by)  # only for its checks of the sizes
    fractions = np.array(sizes) / np.cumsum(sizes)[-1]  # `sum` rounds otherwise from Python 3.12
    weights = np.ones_like(rows) if _are_counts(sizes) and sum(sizes) == len(rows) else rows
    pairs, votes = np.unique(np.stack([positions, classes], 1), axis=0, return_counts=True)
    pairs = pairs[np.lexsort((-votes, pairs[:, 0]))]
    group_classes = pairs[np.unique(pairs[:, 0], return_index=True)[1], 1]
    parts, lacking = np.empty(len(rows), np.int64), np.zeros(len(sizes))
    for _, members in groups(group_classes):
        # What rounding has left a part short of in one class, it is given in the next.
        ends = offsets_of(weights[members])
        lacking += fractions * ends[-1]
        cuts = np.abs(ends - np.cumsum(lacking)[:, None]).argmin(axis=1)
        cuts[np.flatnonzero(fractions)[-1] :] = len(members)
        cuts = np.maximum.accumulate(np.append(0, cuts))
        parts[members] = np.repeat(np.arange(len(sizes)), np.diff(cuts))
        lacking -= np.diff(ends[cuts])
    if len(np.unique(parts)) < np.count_nonzero(fractions):
        message = f"its {len(rows)} distinct values are too few to stratify, as a part stays empty."
        raise DataError(f"{message} Leave out stratify=.", field=by[0])
    return parts[positions]
