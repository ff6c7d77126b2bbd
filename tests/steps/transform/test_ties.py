"""Transforms that pass something to each other give PyTorch's batches, and others stay fused."""

import contextvars
import importlib
import inspect
import itertools
import logging
import os
import random
import sys
import time
import types
import weakref

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps
from timm.utils import random_seed
from torch import manual_seed as start_from
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

import stoker
from tests.support import same
from tests.vision_files import textured

SIZED, FLOATS = v1.Resize((6, 6)), v1.ToTensor()
WIDTH = 0


@pytest.fixture
def folder(tmp_path):
    (images := tmp_path / "images" / "a").mkdir(parents=True)
    for number in range(6):
        textured(12 + number, 20 - number, number).save(images / f"{number}.png")
    return images.parent


def as_pytorch(folder, make, workers=0):
    """`make` gives the arguments of an `ImageFolder`, anew for each loader. Returns `explain()`."""
    found = []
    for kind in (data.DataLoader, stoker.DataLoader):
        parts, *others = make()
        loader = kind(
            datasets.ImageFolder(folder, v1.Compose(parts), *others), 4, num_workers=workers
        )
        torch.manual_seed(0)
        random.seed(0)
        found.append([list(loader), list(loader)])
    same(found[1], found[0], atol=1e-5)
    return loader.explain()


class Notes:
    def write(self, image):
        self.width = image.width
        return image

    def read(self, value):
        return value + self.width


def attribute():
    notes = Notes()
    return notes.write, notes.read


def global_variable():
    def write(image):
        global WIDTH
        WIDTH = image.width
        return image

    return write, lambda value: value + WIDTH


def closure():
    width = 0

    def write(image):
        nonlocal width
        width = image.width
        return image

    return write, lambda value: value + width


def through(store, note, read):
    def make():
        state = store()

        def write(image):
            note(state, image.width)
            return image

        return write, lambda value: value + read(state)

    return make


def default_argument():
    widths = []
    return lambda image: widths.append(image.width) or image, lambda x, seen=widths: x + seen[-1]


def computed_name():
    def write(image):
        sys.modules[__name__].__dict__["WID" + "TH"] = image.width
        return image

    return write, lambda value: value + WIDTH


# Each gives a transform that notes the width of an image, and one that adds that to its value.
CHANNELS = {
    "an attribute": attribute,
    "a global": global_variable,
    "a closure": closure,
    "a default": default_argument,
    "a computed name": computed_name,
    "copyto": through(lambda: np.zeros(()), np.copyto, int),
    "out": through(lambda: np.zeros(1), lambda a, n: np.add(n, 0, a), lambda a: int(a[0])),
    "a tensor": through(lambda: torch.zeros(()), lambda t, n: t.zero_().sub_(-n), int),
    "a generator": through(random.Random, random.Random.seed, lambda r: r.randrange(99)),
    "a namespace": through(
        types.SimpleNamespace, lambda s, n: setattr(s, "width", n), lambda s: s.width
    ),
    "the environment": through(
        lambda: "A_WIDTH", lambda k, n: os.environ.update({k: str(n)}), lambda k: int(os.getenv(k))
    ),
    "the global generator": through(int, lambda _, n: random.seed(n), lambda _: random.random()),
}


@pytest.mark.parametrize("name", CHANNELS)
@pytest.mark.parametrize("reader", ["transform", "target_transform", "by chance", "view"])
def test_a_note_reaches_its_own_row(folder, monkeypatch, name, reader):
    monkeypatch.setenv("A_WIDTH", "0")

    def make():
        write, read = CHANNELS[name]()
        if reader == "target_transform":
            return [write, SIZED, FLOATS], read
        if reader == "view":
            first, second = v1.Compose([SIZED, FLOATS]), v1.Compose([SIZED, FLOATS, read])
            return ([write, lambda image: (first(image), second(image))],)
        return (
            [write, SIZED, FLOATS, read if reader == "transform" else v1.RandomApply([read], 1)],
        )

    as_pytorch(folder, make)


def test_on_workers_and_in_a_table(folder):
    notes = Notes()
    parts = [notes.write, SIZED, FLOATS, notes.read]
    assert "may share state" in as_pytorch(folder, lambda: (parts,), workers=2)
    table = stoker.open(folder).transform("image", v1.Compose(parts))
    [(expected, _)] = data.DataLoader(datasets.ImageFolder(folder, v1.Compose(parts)), 6)
    same(next(iter(stoker.DataLoader(table, 6)))["image"], expected, atol=1e-5)


def seeding(seed):
    def part(image):
        seed(image.width)
        return image

    return lambda: [part, v1.RandomCrop(5), FLOATS]


def seed_after_import(seed):
    from torch import manual_seed

    manual_seed(seed)


def steers_a_transform():
    resize = v1.Resize(20)

    def steer(image):
        resize.size = image.width
        return image

    return [steer, resize, v1.CenterCrop(5), FLOATS]


def steers_an_option():
    mean = [0.0]

    def steer(image):
        mean[0] = image.width
        return image

    return [steer, SIZED, FLOATS, v1.Normalize(mean, [1.0])]


def steers_a_view(zeros):
    statistics = zeros((2, 1)) + 1

    def steer(image):
        statistics[0] = image.width
        return image

    return [steer, SIZED, FLOATS, v1.Normalize(statistics[0], [1.0])]


def replaces_a_transform():
    def choose(image):
        parts[1] = v1.Resize(image.width)
        return image

    parts = [choose, SIZED, v1.CenterCrop(5), FLOATS]
    return parts


def keeps_what_is_then_overwritten():
    seen = []

    def blend(tensor):
        seen.append(tensor.add_(seen[-1]) if seen else tensor)
        return tensor

    return [SIZED, FLOATS, blend, v1.Normalize([0.5], [2.0], inplace=True)]


def reuses_an_image():
    canvas = Image.new("RGB", (9, 9))
    return [lambda image: canvas.paste(image) or canvas, SIZED, FLOATS]


def reuses_a_tensor(*later):
    buffer = torch.zeros(3, 6, 6)
    return [SIZED, FLOATS, buffer.copy_, *later]


def reuses_what_it_attaches():
    width = np.zeros(1)

    def attach(image):
        width[0] = image.width
        return image, width

    return [attach, v2.Resize((6, 6)), lambda pair: np.array(pair[0]) + pair[1]]


def counts_rows_of_several_modes():
    numbers = itertools.count()
    by_width = lambda image: image.convert("L" if image.width % 2 else "RGB")  # noqa: E731
    return [by_width, SIZED, v1.Grayscale(), FLOATS, lambda x: x + next(numbers)]


SINGLE_PARTS = {
    "seeds": seeding(lambda n: torch.manual_seed(n)),
    "seeds under another name": seeding(start_from),
    "seeds the generator itself": seeding(lambda n: torch.default_generator.manual_seed(n)),
    "seeds through a library": seeding(random_seed),
    "seeds by a computed name": seeding(lambda n: getattr(torch, f"manual_{'seed'}")(n)),
    "seeds through an import": seeding(seed_after_import),
    "steers a view of an array": lambda: steers_a_view(np.zeros),
    "steers a view of a tensor": lambda: steers_a_view(torch.zeros),
    "steers a transform": steers_a_transform,
    "steers an option": steers_an_option,
    "replaces a transform": replaces_a_transform,
    "keeps what is then overwritten": keeps_what_is_then_overwritten,
    "reuses an image": reuses_an_image,
    "reuses a tensor": lambda: reuses_a_tensor(v1.Normalize([0.5], [0.5])),
    "reuses a tensor for Python": lambda: reuses_a_tensor(lambda x: x * 2),
    "reuses what it attaches": reuses_what_it_attaches,
    "counts rows": counts_rows_of_several_modes,
}


@pytest.mark.parametrize("name", SINGLE_PARTS)
def test_one_part_with_state_among_others_without(folder, name):
    as_pytorch(folder, lambda: (SINGLE_PARTS[name](),))


STEERED = v1.Resize(20)
THIS_MODULE, WEAKLY_HELD = sys.modules[__name__], weakref.ref(STEERED)
IN_CONTEXT = contextvars.ContextVar("steered")
IN_AN_ARRAY = np.array([None, STEERED])
FAR_DOWN = {**dict.fromkeys(range(5_000)), "last": STEERED}
IN_A_LOADER = stoker.DataLoader([STEERED])
NAME = "STEERED"


def by_import():
    import sys as system

    return getattr(system.modules[__name__], NAME)


# Each gets hold of a known transform that no name in its code leads to.
LOOKUPS = {
    "globals": lambda: globals()[NAME],
    "eval": lambda: eval(NAME),
    "getattr": lambda: getattr(THIS_MODULE, NAME),
    "a module's dict": lambda: THIS_MODULE.__dict__[NAME],
    "sys.modules": lambda: getattr(sys.modules[__name__], NAME),
    "importlib": lambda: getattr(importlib.import_module(__name__), NAME),
    "an import": by_import,
    "a frame": lambda: inspect.currentframe().f_globals[NAME],
    "a function's globals": lambda: closure.__globals__[NAME],
    "a weak reference": lambda: WEAKLY_HELD(),
    "a context variable": lambda: IN_CONTEXT.get(),
    "an array of objects": lambda: IN_AN_ARRAY[1],
    "a long registry": lambda: FAR_DOWN["last"],
    "a loader": lambda: IN_A_LOADER.dataset[0],
}


def steering(find):
    def steer(image):
        find().size = image.width
        return image

    return steer


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_part_that_steers_a_known_one_without_naming_it(folder, name):
    IN_CONTEXT.set(STEERED)
    parts = [steering(LOOKUPS[name]), STEERED, v1.CenterCrop(5), FLOATS]
    as_pytorch(folder, lambda: (parts,))
    table = stoker.open(folder).transform("image", v1.Compose(parts))
    [(expected, _)] = data.DataLoader(datasets.ImageFolder(folder, v1.Compose(parts)), 6)
    same(next(iter(stoker.DataLoader(table, 6)))["image"], expected, atol=1e-5)


def test_a_part_that_steers_through_its_workers_dataset(folder):
    steer = steering(lambda: data.get_worker_info().dataset.transform.transforms[1])
    as_pytorch(folder, lambda: ([steer, v1.Resize(20), v1.CenterCrop(5), FLOATS],), workers=1)


PROJECT = {
    "__init__": "",
    "state": """
import random
from torchvision.transforms import Resize
resize, widths, rng = Resize(20), [], random.Random(0)
""",
    "helpers": "import torch\ndef seed(image): return torch.manual_seed(image.width) and image",
    "parts": """
from . import state
from .helpers import seed
def write(image): return state.widths.append(image.width) or image
def read(value): return value + state.widths[-1]
def steer(image): return setattr(state.resize, "size", image.width) or image
def seeds(image): return seed(image)
def turn(image): return image.rotate(state.rng.uniform(0, 90))
def unchanged(self, image): return image
""",
}


def test_a_project_that_came_from_an_index_is_not_trusted(folder, tmp_path, monkeypatch):
    (info := tmp_path / "site" / "widths-1.dist-info").mkdir(parents=True)
    (info / "RECORD").write_text("widths/__init__.py,,\n")
    (package := info.parent / "widths").mkdir()
    for name, text in PROJECT.items():
        (package / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(info.parent)
    own = importlib.import_module("widths.parts")
    as_pytorch(folder, lambda: ([own.write, SIZED, FLOATS, own.read],))
    as_pytorch(folder, lambda: ([own.steer, own.state.resize, v1.CenterCrop(5), FLOATS],))
    as_pytorch(folder, lambda: ([own.seeds, v1.RandomCrop(5), FLOATS],))
    pairs = stoker.open(folder).select({"left": "image", "right": "image"})
    pair = pairs.transform(["left", "right"], own.turn)[0]
    same(pair["left"], pair["right"])
    monkeypatch.setattr(v2.RandomInvert, "forward", own.unchanged)
    as_pytorch(folder, lambda: ([SIZED, v2.RandomInvert(1), FLOATS],))


def test_two_parts_that_draw_do_so_in_pytorchs_order(folder):
    parts = [
        lambda im: im.rotate(90 * random.random()),
        SIZED,
        FLOATS,
        lambda x: x * random.random(),
    ]
    as_pytorch(folder, lambda: (parts,))


def test_what_cannot_share_anything_stays_fused(folder):
    scale, labels = torch.tensor(2.0), {0: 7}
    for parts, target in [
        ([ImageOps.mirror, SIZED, FLOATS, lambda x: x * scale], labels.get),
        ([Notes().write, SIZED, FLOATS, v1.Lambda(lambda x: x * 2 - 1)], lambda y: y + 1),
    ]:
        assert "Resize, ToTensor fused" in as_pytorch(folder, lambda: (parts, target))  # noqa: B023


class Everyday(v2.Transform):
    """It is not pure, but all that it can get hold of is in plain sight."""

    def __init__(self):
        super().__init__()
        self.paths, self.rng = [f"{n}.png" for n in range(5_000)], np.random.default_rng(0)

    def transform(self, image, _):
        import math

        self.last = time.time(), math.pi, os.path.basename(self.paths[0]), self.rng.random()
        logging.debug("%s", self.__class__.__name__)
        return getattr(ImageOps, f"mir{'ror'}")(Image.fromarray(np.array(image)))


def test_one_unproved_part_leaves_the_others_fused(folder):
    in_place = v1.Normalize([0.5], [2.0], inplace=True)
    explained = as_pytorch(folder, lambda: ([Everyday(), SIZED, FLOATS, in_place],))
    assert "Resize, ToTensor, Normalize fused" in explained


def test_views_with_random_parts_of_the_users_stay_views(folder):
    blur = v1.RandomApply([lambda im: im.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))])
    view = v1.Compose([v1.RandomResizedCrop(6), blur, FLOATS])
    dataset = datasets.ImageFolder(folder, lambda image: [view(image), view(image)])
    assert "as views" in stoker.DataLoader(dataset, 4).explain()
