"""Advice for a script that has no loader, and reads the rows of an HDF5 dataset one by one."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import numpy as np

from stoker.datasets.equality import identical
from stoker.diagnosis import user_lines
from stoker.diagnosis.findings import Finding, finding
from stoker.diagnosis.isolation import isolated
from stoker.diagnosis.report import Report
from stoker.diagnosis.user_lines import Line

_FEWEST = 100  # reads that make a loop
_CHECKED = 64  # rows
_PATIENCE = 60  # seconds


@dataclass
class RowReads:
    """The rows that were read singly from one dataset, and the seconds that took."""

    line: Line | None
    rows: list[int] = field(default_factory=list)
    seconds: float = 0.0


Reads = dict[tuple[str, str], RowReads]  # by path and dataset


@contextmanager
def watching_rows(after_each: Callable[[RowReads], None]) -> Iterator[Reads]:
    import h5py

    plain, reads = h5py.Dataset.__getitem__, Reads()
    by_handle: dict[Any, RowReads] = {}

    def noting(dataset: Any, index: Any, *more: Any, **options: Any) -> Any:
        began = time.perf_counter()
        result = plain(dataset, index, *more, **options)
        seconds = time.perf_counter() - began
        row = index[0] if type(index) is tuple and index else index
        if isinstance(row, int | np.integer):
            if (own := by_handle.get(dataset.id.id)) is None:
                key = os.path.abspath(dataset.file.filename), dataset.name.lstrip("/")
                own = by_handle[dataset.id.id] = reads.setdefault(
                    key, RowReads(user_lines.caller())
                )
            own.rows.append(int(row))
            own.seconds += seconds
            after_each(own)
        return result

    with mock.patch.object(h5py.Dataset, "__getitem__", noting):
        yield reads


def report_on(reads: Reads) -> Report | None:
    found = [_advice(*key, own) for key, own in reads.items() if len(own.rows) >= _FEWEST]
    return Report(notes=["It uses no DataLoader."], findings=found) if found else None


def _advice(path: str, name: str, reads: RowReads) -> Finding:
    evidence = (
        f"{len(reads.rows):,} rows of {name!r} were read one by one, in {reads.seconds:.2g} s"
    )
    remedy = (
        f"import stoker\ncolumn = stoker.open({path!r}, {name!r})[{name!r}]\n"
        "# column[indices] gives all those rows, whole, at once, in any order."
    )
    found = finding("h5py-row-reads", reads.line, evidence, remedy)
    is_right = isolated(
        lambda: _gives_the_rows(remedy, path, name, reads.rows[:_CHECKED]), _PATIENCE
    )
    return replace(found, verdict="identical") if is_right is True else found


def _gives_the_rows(remedy: str, path: str, name: str, rows: list[int]) -> bool:
    import h5py

    exec(remedy, names := dict[str, Any]())
    with h5py.File(path) as file:
        return identical(names["column"][rows], np.stack([file[name][row] for row in rows]))
