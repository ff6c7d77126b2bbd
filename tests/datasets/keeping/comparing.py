"""Runs a dataset for four epochs under both loaders, and compares all that can be seen of them."""

import itertools
import linecache
import random
import shutil
import tempfile
import time
import warnings
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils import data

import stoker
from tests.datasets.lifting.comparing import outcomes

ROWS, EPOCHS = 8, 4


def rest():
    """Nothing is kept of a file that has only just been written."""
    time.sleep(0.03)


def fingerprint(value):
    """Types, key order, shapes, strides, flags and bytes."""
    if isinstance(value, torch.Tensor):
        return type(value), value.stride(), fingerprint(value.numpy())
    if isinstance(value, np.ndarray):
        layout = value.dtype.str, value.shape, value.strides, value.flags.writeable
        return type(value), *layout, zlib.crc32(value.tobytes())
    if isinstance(value, Image.Image):
        looks = value.mode, value.size, repr(value.info), value.readonly
        return type(value), *looks, value.getpalette(), zlib.crc32(value.tobytes())
    if hasattr(value, "keys"):
        return type(value), [(key, fingerprint(value[key])) for key in value]
    if isinstance(value, list | tuple):
        return type(value), list(map(fingerprint, value))
    return type(value), repr(value)


def fingerprints(samples):
    """A `collate_fn` that then overwrites the samples, as their owner may."""
    found = repr(fingerprint(samples))
    for sample in samples:
        for part in sample if type(sample) is tuple else [sample]:
            if isinstance(part, torch.Tensor) or getattr(part, "flags", {"W": False})["W"]:
                part[...] = 0
    return found


def history(kind, dataset, **options):
    """All that the epochs give and leave behind. An error counts by its type."""
    loader, found = kind(dataset, 4, True, **{"collate_fn": fingerprints} | options), []
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        for epoch in range(EPOCHS):
            dataset.epoch = epoch
            found.append(list(map(fingerprint, outcomes(loader))))
            found.append([torch.rand(1).item(), random.random(), np.random.rand()])
            getattr(dataset, "between_epochs", int)()
    return found, fingerprint(getattr(dataset, "log", None))


def check(make, root, **options):
    """A class that `writes` gets a copy of the files under each loader."""

    def run(kind):
        if not getattr(make, "writes", False):
            return history(kind, make(root), **options)
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(root, folder, dirs_exist_ok=True)
            rest()
            return history(kind, make(Path(folder)), **options)

    ours, theirs = run(stoker.DataLoader), run(data.DataLoader)
    for mine, other in zip(
        repr(ours).split("(<class"), repr(theirs).split("(<class"), strict=False
    ):
        assert mine == other, (mine, other)  # which is easier to read than the whole
    assert ours == theirs
    return theirs[0]


_cell_numbers = itertools.count()


def from_cell(body, names):
    """Define a subclass of `names["Files"]` as a notebook does, with this `__getitem__`."""
    name = f"<kept cell {next(_cell_numbers)}>"
    text = "class Cell(Files):\n    def __getitem__(self, i):\n"
    text += "".join(f"        {line}\n" for line in body)
    linecache.cache[name] = len(text), None, text.splitlines(True), name
    names = names | {"__name__": "cell"}
    exec(compile(text, name, "exec"), names)
    return names["Cell"]
