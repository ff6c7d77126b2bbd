"""A loader's `state_dict`: what it holds, and whether a saved one belongs to this loader."""

import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from stoker.errors import DataError
from stoker.steps.step import Step
from stoker.steps.stored import Stored
from stoker.steps.subset import Subset
from stoker.storage.files import File
from stoker.table.chain import Chain
from stoker.table.stream import Stream

VERSION = 1
_SAMPLE = 1024


def describe_data(dataset: Any) -> dict[str, Any]:
    """Enough to tell other data from this, and nothing that changes when it is moved."""
    rows = (
        None
        if isinstance(dataset, IterableDataset)
        else len(dataset)
        if hasattr(dataset, "__len__")
        else None
    )
    if isinstance(dataset, Stream):
        marks = [_file_mark(dataset._paths[n]) for n in (0, len(dataset._paths) - 1)]
        return {"rows": None, "contents": _checksum([len(dataset._paths), *marks])}
    if not isinstance(dataset, Chain):
        return {"rows": rows, "contents": None}
    return {
        "rows": rows,
        "contents": _checksum([mark for step in dataset._step.walk() for mark in _marks(step)]),
    }


def check(saved: Any, current: Mapping[str, Any]) -> None:
    """`current` holds what must be the same."""
    if not isinstance(saved, Mapping) or not isinstance(saved.get("version"), int):
        raise ValueError("this is not the state of a stoker.DataLoader: it has no 'version'")
    if saved["version"] > VERSION:
        raise ValueError(
            f"the state is of a newer format (version: saved {saved['version']}, current "
            f"{VERSION}). Upgrade Stoker."
        )
    for name in ("epoch", "batch", "position"):
        if type(saved.get(name)) is not int or saved[name] < 0:
            raise ValueError(f"the state is damaged: its {name!r} is {saved.get(name)!r}")
    differences = [
        f"  {name}: saved {saved.get(name)!r}, current {value!r}"
        for name, value in current.items()
        if saved.get(name) != value
    ]
    if differences:
        raise ValueError(
            "\n".join(
                ["the state is from a loader with other data or another order:", *differences]
            )
            + "\nMake the loader as it was, or start the epoch again with set_epoch."
        )


def _marks(step: Step) -> list[Any]:
    if isinstance(step, Subset):
        rows = step.recipe()
        return [repr(rows) if isinstance(rows, range) else rows]
    if not isinstance(step, Stored):
        return []
    segments = step.source.segments
    ends = [segments.paths[number] for number in (0, len(segments.paths) - 1)]
    if not ends[0]:
        arrays = [x for x in step.source.contents() or () if isinstance(x, np.ndarray) and x.ndim]
        return [segments.offsets, *(x[:: len(x) // 4 + 1].flat[:_SAMPLE] for x in arrays)]
    if len(segments.paths) == segments.length > 1:  # a file a row, so names tell rows apart
        return [os.path.basename(path) for path in ends]
    return [segments.offsets, *map(_file_mark, ends)]


def _file_mark(path: str) -> str:
    """Its size, and some bytes from its middle."""
    with suppress(DataError):
        file = File(path)
        start = max(file.size // 2 - _SAMPLE, 0)
        return (
            f"{file.size} {zlib.crc32(file.read(start, min(2 * _SAMPLE, file.size - start)).data)}"
        )
    return ""


def _checksum(marks: list[Any]) -> str:
    value = 0
    for mark in marks:
        if isinstance(mark, np.ndarray) and mark.dtype.hasobject:
            mark = [item for item in mark.tolist() if isinstance(item, str | bytes)]
        value = zlib.crc32(
            mark.tobytes() if isinstance(mark, np.ndarray) else ascii(mark).encode(), value
        )
    return f"{value:08x}"
