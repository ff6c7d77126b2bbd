"""`stoker bench`: times Stoker on the user's data, against PyTorch with a typical Dataset."""

import json
import os
from argparse import Namespace
from functools import lru_cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch.utils import data

from stoker.cli.info import opened
from stoker.cli.outcome import Outcome, UsageError
from stoker.codecs import compression
from stoker.diagnosis.isolation import ExperimentFailure, isolated
from stoker.diagnosis.timing import Timing, timed
from stoker.formats import registry
from stoker.importing import require_extra
from stoker.loader.loader import DataLoader
from stoker.runtime import machine
from stoker.storage.files import File
from stoker.storage.remote.urls import is_url, without_secrets
from stoker.table import opening
from stoker.table.chain import last_step
from stoker.table.table import Table

_FIRST_BATCH_TIMEOUT = 60  # seconds for a first batch
_READS = {
    "hdf5": "with h5py",
    "npy": "from a NumPy memmap",
    "npz": "from arrays that np.load has read",
    "pt": "with torch.load",
    "image": "with Pillow",
    "jsonl": "with json.loads, from lines in memory",
    "csv": "with iloc, from a frame that pandas has read",
    "parquet": "with iloc, from a frame that pandas has read",
}


def run(options: Namespace) -> Outcome:
    table, arguments, _ = opened(options)
    if not len(table):
        raise UsageError(f"{without_secrets(options.path)[0]} has no rows")
    if items := [name for name, field in table.fields.items() if field.kind == "item"]:
        table = opening.open(options.path, **arguments, ragged=items)
    size = options.batch_size
    # Three loaders are timed: Stoker's, and PyTorch's with and without workers.
    seconds = options.seconds / 3
    ours = timed(DataLoader(table, size, shuffle=True), seconds)
    dataset = _BaselineDataset(table, arguments)
    theirs, trouble = dict[str, Timing](), "no Dataset is known that a user would write for this"
    if dataset.way is not None:
        theirs, trouble = _time_pytorch(dataset, size, seconds)
    best = max((timing.rate for timing in theirs.values()), default=0)
    ratio = ours.rate / best if best else None

    way = f" PyTorch's Dataset reads each row {_READS[dataset.way]}." if dataset.way else ""
    lines = [f"Shuffled batches of {size}.{way}"]
    loaders = {}
    for name, timing in {"Stoker": ours, **theirs}.items():
        rate, wait = timing.rate, timing.start_up
        lines.append(f"  {name:<20}{rate:>14,.0f} rows/s, after {wait:.2f} s for the first batch")
        loaders[name] = {"rows_per_second": rate, "first_batch_seconds": wait}
    if ratio is None:
        lines.append(f"There is no ratio, since PyTorch's loader gave no batch: {trouble}.")
    else:
        lines.append(f"Stoker: {ratio:,.1f}x.")
    return Outcome({"batch_size": size, "loaders": loaders, "ratio": ratio}, lines)


def _time_pytorch(
    dataset: "_BaselineDataset", size: int, seconds: float
) -> tuple[dict[str, Timing], str]:
    """Times PyTorch's loader with no workers and with one per CPU. Also returns any error text."""
    timings, trouble = {}, ""
    for workers in (0, machine.cpus()):
        loader = data.DataLoader(
            dataset, size, True, num_workers=workers, collate_fn=_collate_if_possible
        )
        outcome = isolated(partial(timed, loader, seconds), _FIRST_BATCH_TIMEOUT + seconds)
        if not isinstance(outcome, ExperimentFailure):
            timings[f"PyTorch, {workers} workers"] = outcome
            continue
        trouble = outcome.text
        if outcome.kind == "hangs":
            break
    return timings, trouble


class _BaselineDataset(data.Dataset[Any]):
    """Reads each row through the format's own library, with files kept open."""

    def __init__(self, table: Table, arguments: dict[str, Any]) -> None:
        self._names = tuple(table.fields)
        self._edges = np.unique(last_step(table).edges("segments"))
        starts = table.select(["_file", "_segment"])[self._edges[:-1]]
        self._files, self._segments = starts["_file"], starts["_segment"]
        self._grouped = "group" in arguments
        form = "" if is_url(self._files[0]) else _format_of(self._files[0], arguments)
        rows = arguments.get("rows", "file" if form == "pt" else 0)
        self._segment_is_row = isinstance(rows, str)
        unusual = (
            rows not in (0, "file", "group")
            or any("@" in name for name in self._names)
            or (form == "jsonl" and self._files[0].endswith(".json"))
            or (form == "pt" and not self._segment_is_row)
            or (form in ("csv", "parquet") and find_spec("pandas") is None)
        )
        self.way = None if unusual or form not in _READS else form

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __getitem__(self, index: int) -> Any:
        segment = int(np.searchsorted(self._edges, index, "right")) - 1
        path = self._files[segment]
        if self.way == "image":
            from PIL import Image

            return np.array(Image.open(path).convert("RGB"))
        if self.way == "pt":
            return torch.load(path, map_location="cpu")
        group = self._segments[segment].removeprefix(f"{path}:") if self._grouped else ""
        contents = _contents(self.way, path, group, self._names, os.getpid())
        row = () if self._segment_is_row else index - int(self._edges[segment])
        if self.way == "jsonl":
            return json.loads(contents[row])
        if self.way in ("csv", "parquet"):
            return contents.iloc[row].to_dict()
        return [np.array(array[row]) for array in contents]


def _format_of(path: str, arguments: dict[str, Any]) -> str:
    if arguments.get("format"):
        return str(arguments["format"])
    return "raw" if "dtype" in arguments else registry.of_path(path).name


@lru_cache(256)
def _contents(form: str, path: str, group: str, names: tuple[str, ...], process: int) -> Any:
    """Opens a file and returns its lines or its arrays.

    `process` is only part of the cache key, so that a worker does not use its parent's handles.
    """
    if form == "jsonl":
        return [
            line for line in b"".join(compression.pieces(File(path))).split(b"\n") if line.strip()
        ]
    # The baseline reads as a user would, not through Stoker.
    if form in ("csv", "parquet"):
        pandas = import_module("pandas")
        if form == "parquet":
            return pandas.read_parquet(path, columns=list(names))
        return pandas.read_csv(path, sep="\t" if ".tsv" in path else ",")
    if form == "npy":
        return [np.load(path, mmap_mode="r")]  # noqa: TID251
    if form == "npz":
        return [np.load(path)[name] for name in names]  # noqa: TID251
    import h5py

    from stoker.formats.arrays.hdf5.access import missing_filters

    datasets = [h5py.File(path)[group or "/"][name] for name in names]
    if any(missing_filters(each) for each in datasets if isinstance(each, h5py.Dataset)):
        require_extra("hdf5plugin", "hdf5plugin", "Timing h5py on this file")
    return datasets


def _collate_if_possible(rows: list[Any]) -> Any:
    try:
        return data.default_collate(rows)
    except (RuntimeError, TypeError, KeyError):  # rows that do not stack
        return rows
