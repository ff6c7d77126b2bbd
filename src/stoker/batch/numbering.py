"""Gives each category one code in all the fields that are joined."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from itertools import combinations, pairwise
from typing import Any

import numpy as np

from stoker.arrays import ints
from stoker.batch.conversion import Conversion, Mismatch
from stoker.errors import listing


def with_one_numbering(found: list[Conversion], keep_first: bool) -> list[Conversion]:
    """Return the conversions with the same `names`, and the `codes` that lead there."""
    fields = [each.field for each in found]
    keys = {n: _keys(field.names) for n, field in enumerate(fields) if field.names is not None}
    if not keys:
        return found
    first = min(keys)
    shown = [f"the categories {listing(field.names or (), 5)}" for field in fields]
    numbers = _numbering(keys, [n for n in keys if fields[n].ordered], shown)
    codes = {n: ints([numbers[key] for key in listed]) for n, listed in keys.items()}
    moved = {n for n, listed in codes.items() if (listed != np.arange(len(listed))).any()}
    if keep_first and (len(numbers) > len(keys[first]) or first in moved):
        remedy = "Open the files without rows='file', or give all the same categories."
        raise Mismatch(max(keys), shown[max(keys)], first, shown[first], remedy)
    is_label = all(fields[n].is_label for n in keys)
    if plain := [n for n in range(len(fields)) if n not in keys]:
        # Plain numbers beside labels are labels too, unless those are numbered in several ways.
        if is_label and not moved:
            return [each.giving(names=None, is_label=False) for each in found]
        remedy = "Make both categorical, or open them apart and number each with .lookup."
        raise Mismatch(plain[0], f"plain {fields[plain[0]]}", first, shown[first], remedy)
    common: dict[str, Any] = {"names": [name for name, _ in numbers], "is_label": is_label}
    common["ordered"] = all(field.ordered for field in fields)
    if all(field.dtype.kind in "iu" for field in fields) and not keep_first:
        dtype = np.result_type(*(field.dtype for field in fields))
        fits = dtype.kind in "iu" and len(numbers) - 1 <= np.iinfo(dtype).max
        common["dtype"] = dtype if fits else np.dtype(np.int64)
    return [
        replace(each.giving(**common), codes=codes[number] if number in moved else None)
        for number, each in enumerate(found)
    ]


def _keys(names: list[Any]) -> list[tuple[Any, int]]:
    """Tell repeated names apart, such as the two "crane"s of ImageNet."""
    seen, keys = Counter[Any](), []
    for name in names:
        keys.append((name, seen[name]))
        seen[name] += 1
    return keys


def _numbering(keys: dict[int, list[Any]], ordered: list[int], shown: list[str]) -> dict[Any, int]:
    """Number names as they come, or if that breaks an order, in one that all agree with."""
    merged = dict.fromkeys(key for listed in keys.values() for key in listed)
    numbers = {key: code for code, key in enumerate(merged)}
    broken = [n for n in ordered if keys[n] != sorted(keys[n], key=numbers.__getitem__)]
    if not broken:
        return numbers
    if (agreed := _in_order(merged, [keys[n] for n in ordered])) is not None:
        return agreed
    pairs = combinations(ordered, 2)
    clashes = ((a, b) for a, b in pairs if _in_order((), [keys[a], keys[b]]) is None)
    first, second = next(clashes, (ordered[0], ordered[-1]))
    remedy = "Their orders differ. Open them apart, and number each with .lookup."
    raise Mismatch(second, shown[second], first, shown[first], remedy)


def _in_order(keys: Iterable[Any], orders: list[list[Any]]) -> dict[Any, int] | None:
    """Number keys so that each of the lists rises, or return None if that is impossible."""
    graph = TopologicalSorter[Any](dict.fromkeys(keys, ()))
    for order in orders:
        for lower, higher in pairwise(order):
            graph.add(higher, lower)
    try:
        return {key: code for code, key in enumerate(graph.static_order())}
    except CycleError:
        return None
