"""Which callables are proved to leave nothing behind, and what they are found to depend on."""

import argparse
import collections
import functools
import itertools
import operator
import os
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps
from torchvision import transforms as v1
from torchvision.transforms import v2

from stoker.usercode.effects import Dependencies, prove_pure

ALONE = Dependencies(variables=False, generators=False)
READS = Dependencies(variables=True, generators=False)
DRAWS = Dependencies(variables=False, generators=True)
READS_AND_DRAWS = Dependencies(variables=True, generators=True)

MEAN, ARRAY, LOG, NAMES = torch.zeros(3), np.zeros(3), [], {"cat": 0}
SCALE, OPTIONS = 2, argparse.Namespace(size=3)
COUNTER, DEFAULTS, RNG = itertools.count(), collections.defaultdict(list), np.random.default_rng()
NORMALIZE = v1.Normalize([0], [1])
KEYWORDS = {"out": MEAN}


class Blur:
    def __init__(self):
        self.sigma = [0.1, 2.0]

    def __call__(self, image):
        return image.filter(ImageFilter.GaussianBlur(radius=self.radius()))

    def radius(self):
        return random.uniform(self.sigma[0], self.sigma[1])


class Shift(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", MEAN)

    def forward(self, tensor):
        return tensor - self.mean


class Remembers:
    def __call__(self, value):
        self.last = value


class Appends(Shift):
    def forward(self, tensor):
        self.mean += tensor


class Computed:
    size = property(lambda _: LOG.pop())

    def __call__(self, value):
        return value * self.size


class Indexed:
    def __call__(self, value):
        return value

    def __getitem__(self, key):
        LOG.append(key)


INDEXED = Indexed()


def in_place(tensor):
    tensor /= 255
    tensor[0] = 0
    return tensor.sub_(0.5)


def assigns_global(value):
    global SCALE
    SCALE = value


def assigns_closure():
    last = None

    def note(value):
        nonlocal last
        last = value

    return note


def through_alias(value):
    alias = ARRAY
    alias += value


def assigns_item(value):
    NAMES["last"] = value


def deletes_item(value):
    del NAMES[value]


def imports(value):
    import os

    os.putenv("LAST", value)


def steers(value):
    alias = NORMALIZE
    alias.mean[0] = value


class PassesItself:
    def __init__(self):
        self.values = []

    def __call__(self, value):
        (lambda me: me.values.append(value))(self)


def hooked():
    (module := Shift()).register_forward_hook(Remembers())
    return module


PURE = {
    "arithmetic": (lambda x: x * 2 - 1, ALONE),
    "methods": (lambda x: x.repeat(3, 1, 1) if x.shape[0] == 1 else x, ALONE),
    "Pillow": (lambda image: image.convert("RGB").resize((2, 2), Image.Resampling.BOX), ALONE),
    "a comprehension": (lambda crops: torch.stack([x.to(torch.float32) for x in crops]), ALONE),
    "its argument in place": (in_place, ALONE),
    "one-hot": (lambda y: torch.zeros(9).scatter_(0, torch.tensor(y), value=1), ALONE),
    "a library's function": (ImageOps.exif_transpose, ALONE),
    "a class": (float, ALONE),
    "a partial": (functools.partial(torch.clamp, min=0), ALONE),
    "Lambda": (v1.Lambda(lambda x: -x), ALONE),
    "Lambda of v2": (v2.Lambda(lambda x: -x), ALONE),
    "no source": (eval("lambda x: abs(x)"), ALONE),
    "a global": (lambda x: x * SCALE, READS),
    "a tensor": (lambda x: torch.clamp(x - MEAN, 0, 1), READS),
    "a default": (lambda x, log=LOG: x * log[-1], READS),
    "options": (lambda x: x * OPTIONS.size, READS),
    "a helper": (lambda x: in_place(x) + 1, READS),
    "a dict's method": (NAMES.get, READS),
    "a module": (Shift(), READS),
    "a file": (lambda path: Image.open(path).convert("L"), READS),
    "noise": (lambda x: x + torch.randn_like(x), DRAWS),
    "an unfused transform": (v2.ElasticTransform(), DRAWS),
    "a blur by chance": (v1.RandomApply([Blur()]), READS_AND_DRAWS),
}
UNPROVED = {
    "a NumPy call": lambda x: np.copyto(ARRAY, x),
    "out by position": lambda x: np.add(x, 1, ARRAY),
    "out by keyword": lambda x: torch.clamp(x, 0, 1, out=MEAN),
    "out in a dict": lambda x: torch.clamp(x, 0, 1, **KEYWORDS),
    "out in a partial": functools.partial(torch.clamp, min=0, out=MEAN),
    "operator": lambda x: operator.setitem(NAMES, "last", x),
    "a partial of it": functools.partial(operator.setitem, NAMES, "last"),
    "a method": lambda x: LOG.append(x),
    "a bound method": LOG.append,
    "an unlisted method": lambda x: ARRAY.fill(x),
    "a default": lambda x, log=LOG: log.append(x),
    "a comprehension": lambda x: [each.add_(x) for each in (MEAN,)],
    "an iterator": lambda x: next(COUNTER),
    "a defaultdict": lambda x: DEFAULTS[x],
    "its own generator": lambda x: RNG.random(),
    "a seed": lambda x: torch.manual_seed(x),
    "the environment": lambda x: os.environ.get(x),
    "a file": lambda image: image.save("last.png"),
    "a saved array": lambda x: np.save("last.npy", x),
    "a mapped file": lambda x: np.copyto(np.load("last.npy", "r+"), x),
    "a method by name": lambda image: operator.methodcaller("save", "last.png")(image),
    "another transform's option": steers,
    "itself under another name": PassesItself(),
    "an unlisted builtin": lambda x: os.putenv("LAST", x),
    "open": lambda path: open(path, "w"),  # noqa: SIM115
    "one of torch's": lambda x: torch.set_num_threads(x),
    "setattr on a function": lambda x: setattr(in_place, "last", x),
    "setattr": lambda x: setattr(OPTIONS, "size", x),
    "a special name": lambda x: x.__class__,
    "a module passed on": lambda x: x(np),
    "a name without a value": lambda x: later(x),  # noqa: F821
    "a global": assigns_global,
    "a closure": assigns_closure(),
    "an alias": through_alias,
    "an item": assigns_item,
    "a deleted item": deletes_item,
    "an import": imports,
    "a helper": lambda x: assigns_item(x),
    "a cache": functools.cache(in_place),
    "an attribute": Remembers(),
    "a buffer": Appends(),
    "a property": Computed(),
    "a special method": lambda x: INDEXED[x],
    "a hook": hooked(),
    "inside a library's transform": v1.RandomApply([v1.Lambda(Remembers())]),
    "a layer with statistics": torch.nn.BatchNorm2d(3),
}


@pytest.mark.parametrize("name", PURE)
def test_what_is_proved_pure(name):
    function, dependencies = PURE[name]
    assert prove_pure(function) == dependencies


@pytest.mark.parametrize("name", UNPROVED)
def test_what_is_not(name):
    assert prove_pure(UNPROVED[name]) is None


def test_a_patched_call_is_not_taken_for_the_known_one(monkeypatch):
    monkeypatch.setattr(np, "abs", functools.wraps(np.abs)(lambda x: LOG.append(x)))
    assert prove_pure(lambda x: np.abs(x)) is None
