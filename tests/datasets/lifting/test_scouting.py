"""The scout finds the files that rows will read, and leaves no mark."""

import random
import sys
import types
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data

from stoker.datasets.lifting.scouting import scout
from tests.datasets.lifting import corpus
from tests.datasets.lifting.comparing import from_cell
from tests.support import same

ROWS = [5, 0, 9]
PHOTO = "Image.open(self.paths[i])"
ARRAY = "np.load(self.root / f'{i}.npy')"


def is_reader(function):
    return function is Image.open or function is np.load


class Helped(corpus.Data):
    def read(self, path, mode):
        self.calls += 1
        return Image.open(path).convert(mode)


@pytest.mark.parametrize(
    "body",
    [
        [f"return {PHOTO}, {ARRAY}"],
        [f"return unknown.call({PHOTO}.rotate(3), mask={ARRAY}[random.randrange(2)])"],
        ["a = self.read(self.paths[i], 'L')", "assert a.size[0] < 0", f"return a, {ARRAY}"],
        [f"with {PHOTO} as a:", "    w, h = a.size", f"    return {ARRAY}"],
        ["try:", f"    a = {PHOTO}", "finally:", "    self.log.append(i)", f"b = {ARRAY}"],
        ["while True:", f"    return {PHOTO}, {ARRAY}"],
        ["for _ in range(9):", f"    a = {PHOTO}", "    break", f"b = {ARRAY}"],
        [f"a = {PHOTO}", "if random.random() < 0.5:", "    return a", f"return {ARRAY}"],
        ["if torch.is_tensor(i):", "    i = i.item()", f"return {PHOTO}, {ARRAY}"],
        ["Image.open(self.listing.iloc[i].path)", ARRAY],
        ["Image.open(self.listing['path'].values[i])", ARRAY],
        ["j = i", "if random.random() < 0.5:", "    j = 0", "np.load(self.paths[j])", PHOTO, ARRAY],
    ],
)
def test_both_files_are_found(root, body):
    dataset = from_cell(body, Helped)(root)
    photos, arrays = [dataset.paths[n] for n in ROWS], [root / f"{n}.npy" for n in ROWS]
    assert scout(dataset, ROWS, is_reader) == [(Image.open, photos), (np.load, arrays)]
    assert (dataset.calls, dataset.log) == (0, [])


def test_rows_are_followed_through_pytorchs_wrappers(root):
    first, second = from_cell([PHOTO])(root), from_cell([ARRAY])(root)
    both = data.Subset(data.Subset(first, [7, 3]) + second, np.array([4, 1, 0]))
    assert scout(both, [0, 1, 2], is_reader) == [
        (np.load, [root / "2.npy"]),
        (Image.open, [first.paths[3], first.paths[7]]),
    ]


def test_a_packages_lazy_reader_is_found(root, monkeypatch):
    dataset = from_cell(["return self.package.load(self.paths[i])"])(root)
    dataset.package = types.ModuleType("numpy")
    monkeypatch.setitem(sys.modules, "numpy.lazy", types.SimpleNamespace(load=np.load))
    assert scout(dataset, [1], is_reader) == [(np.load, [dataset.paths[1]])]


@pytest.mark.parametrize("rows", [[], ["a"], [[1, 2]], [1000], [None]])
def test_unusual_rows_give_nothing(root, rows):
    assert scout(corpus.Photos(root), rows, is_reader) == []


def test_endless_recursion_ends(root):
    assert scout(from_cell(["self[i], self[i], self[i]", "self[i]"])(root), ROWS, is_reader) == []


@contextmanager
def calls_of_python():
    """Gives the files of the functions that run."""
    files = set()
    sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
    try:
        yield files
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("kind", corpus.LIFTED + corpus.TRAPS)
def test_nothing_is_run_read_or_drawn(root, kind):
    def state():
        own = [getattr(dataset, name, None) for name in ("calls", "log", "x", "t")]
        return repr(own), torch.get_rng_state(), random.getstate(), np.random.get_state()[1:3]

    dataset = kind(root)
    before = state()
    with calls_of_python() as files:
        scout(dataset, ROWS, is_reader)
    same(state(), before)
    assert not [file for file in files if file == corpus.__file__ or file.endswith("files.py")]
