"""`stoker bench`: both loaders on the user's own data, PyTorch's over a hand-written Dataset."""

import json
import os
from argparse import Namespace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch.utils import data

from stoker.cli.info import opened
from stoker.cli.main import Mistake, Outcome
from stoker.diagnosis.isolation import Trouble, isolated
from stoker.diagnosis.timing import timed
from stoker.formats import registry
from stoker.loader.loader import DataLoader
from stoker.storage import compression, machine
from stoker.table import opening
from stoker.table.table import Table

_PATIENCE = 60  # seconds for a first batch


def run(options: Namespace) -> Outcome:
    table, arguments, _ = opened(options)
    if not len(table):
        raise Mistake(f"{options.path} has no rows")
    size, seconds = options.batch_size, options.seconds / 3
    if any(field.kind == "image" for field in table.fields.values()):
        table = opening.open(options.path, **arguments, ragged=["image"])
    ours = timed(DataLoader(table, size, True), seconds)
    dataset = _Plain(table, arguments)
    results = {"Stoker": ours}
    for workers in (0, machine.cpus()):
        loader = data.DataLoader(dataset, size, True, num_workers=workers, collate_fn=_collated)
        if not isinstance(timing := isolated(partial(timed, loader, seconds), _PATIENCE), Trouble):
            results[f"PyTorch, {workers} workers"] = timing
        elif timing.kind == "hangs":
            break
    lines = [f"Shuffled batches of {size}. PyTorch's Dataset reads each row {dataset.how}."]
    lines += [
        f"  {name:<20}{t.rate:>14,.0f} rows/s, after {t.start_up:.2f} s for the first batch"
        for name, t in results.items()
    ]
    best = max((timing.rate for timing in results.values() if timing is not ours), default=0)
    lines.append(
        f"Stoker: {ours.rate / best:,.1f}x."
        if best
        else f"PyTorch's loader gave no batch in {_PATIENCE} s."
    )
    rates = {
        name: {"rows_per_second": t.rate, "first_batch_seconds": t.start_up}
        for name, t in results.items()
    }
    return Outcome(
        {"batch_size": size, "loaders": rates, "ratio": ours.rate / best if best else None}, lines
    )


class _Plain(data.Dataset[Any]):
    """Each row through the format's own library, with files kept open."""

    def __init__(self, table: Table, arguments: dict[str, Any]) -> None:
        self._table, self._names, self._arguments = table, list(table.fields), arguments
        edges = np.unique(table._step.edges("segments"))
        places = table.select(["_file", "_segment"])[edges[:-1]]
        self._edges, self._files, self._segments = edges, places["_file"], places["_segment"]
        self._form = arguments.get("format") or (
            "raw" if "dtype" in arguments else registry.of_file(self._files[0]).name
        )
        self._whole = isinstance(arguments.get("rows", "file" if self._form == "pt" else 0), str)
        usual = arguments.get("rows") in (None, 0, "file", "group") and not any(
            "@" in name for name in self._names
        )
        usual = usual and (self._form != "jsonl" or not self._files[0].endswith(".json"))
        self.how = _HOW.get(self._form if usual else "", "from the table, one at a time")

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Any:
        segment = int(np.searchsorted(self._edges, index, "right")) - 1
        path, row = self._files[segment], () if self._whole else index - int(self._edges[segment])
        if self.how not in _HOW.values():
            return self._table[index]
        if self._form == "image":
            from PIL import Image

            return np.array(Image.open(path).convert("RGB"))
        if self._form == "pt":
            return torch.load(path, map_location="cpu") if self._whole else self._table[index]
        group = (
            self._segments[segment].removeprefix(f"{path}:") if "group" in self._arguments else ""
        )
        arrays = _opened(self._form, path, group, tuple(self._names), os.getpid())
        return (
            json.loads(arrays[row])
            if self._form == "jsonl"
            else [np.array(array[row]) for array in arrays]
        )


_HOW = {
    "hdf5": "with h5py",
    "npy": "from a NumPy memmap",
    "npz": "from arrays that np.load has read",
    "pt": "with torch.load",
    "image": "with Pillow",
    "jsonl": "with json.loads, from lines in memory",
}


@lru_cache(256)
def _opened(form: str, path: str, group: str, names: tuple[str, ...], process: int) -> Any:
    if form == "jsonl":
        return [line for line in b"".join(compression.chunks(path)).split(b"\n") if line.strip()]
    if form == "npy":
        return [np.load(path, mmap_mode="r")]
    if form == "npz":
        return [np.load(path)[name] for name in names]
    import h5py
    import hdf5plugin  # noqa: F401

    return [h5py.File(path)[group or "/"][name] for name in names]


def _collated(rows: list[Any]) -> Any:
    try:
        return data.default_collate(rows)
    except (RuntimeError, TypeError, KeyError):  # rows that do not stack
        return rows
