"""Runs a dataset under Stoker's loader and under PyTorch's, and compares all that they do."""

import itertools
import linecache
import random
import warnings

import numpy as np
import torch
from PIL import Image
from torch.utils import data

import stoker
from tests.datasets.lifting import corpus
from tests.support import same


def outcomes(loader):
    """Each batch or its error. PyTorch's iterator goes on after one."""
    batches = iter(loader)
    for _ in range(len(loader)):
        try:
            yield next(batches)
        except Exception as error:
            yield type(error).__name__


def history(kind, make, size=4, **options):
    """All that two epochs give, and all that they leave behind."""
    dataset = make()
    loader, found = kind(dataset, size, True, **options), []
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(2):
            found.append(list(outcomes(loader)))
            getattr(dataset, "between_epochs", int)()
    state = {name: getattr(dataset, name, None) for name in ("calls", "log", "x", "t")}
    return [found, state, torch.rand(1), random.random(), np.random.rand()], loader


def check(make, **options):
    ours, loader = history(stoker.DataLoader, make, **options)
    same(ours, history(data.DataLoader, make, **options)[0])
    return loader


_cell_numbers = itertools.count()


def from_cell(body, base=corpus.Data, edit=("", "")):
    """Define a class as a notebook does, whose source is in `linecache` alone, after an `edit`."""
    name = f"<cell {next(_cell_numbers)}>"
    text = "class Cell(Base):\n    def __getitem__(self, i):\n"
    text += "".join(f"        {line}\n" for line in body)
    linecache.cache[name] = len(text), None, text.replace(*edit).splitlines(True), name
    names = vars(corpus) | {"Base": base, "__name__": "cell"}
    exec(compile(text, name, "exec"), names)
    return names["Cell"]


class Forgiving(corpus.Data):
    def __getitem__(self, i):
        try:
            image = Image.open(self.paths[i]).convert("RGB")
        except Image.DecompressionBombError:
            image = Image.new("RGB", (2, 2))
        return np.array(image.resize((2, 2)))
