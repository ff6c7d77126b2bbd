"""Code that does not behave as its library ships it is noticed, and run as it is."""

import functools
from unittest import mock

import h5py
import pytest
import timm.data
import torch
from PIL import Image
from timm.data import auto_augment
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import _functional_pil, v2

import stoker
from stoker.media.image.operations import registry
from stoker.usercode.shipped import is_as_shipped
from tests.support import same
from tests.vision_files import textured

CORNER = (0, 0, 4, 4)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "cat").mkdir()
    for number in range(6):
        textured(12, 10, number).save(tmp_path / "cat" / f"{number}.png")
    return tmp_path


class Photos(data.Dataset):
    def __init__(self, root, transform):
        self.paths, self.transform = sorted(root.glob("*/*.png")), transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB")), 0


def images_of(loader):
    return torch.cat([batch[0] for batch in loader])


def corner(image, *_, **__):
    return image.crop(CORNER)


def method(_, image, *__):
    return image.crop(CORNER)


def disguised(function, real):
    return functools.wraps(real)(lambda *args, **keywords: function(*args, **keywords))


def hook(_, __, image):
    return image.rotate(90)


def hooked(patch, part):
    patch.setattr(part, "_forward_hooks", {0: hook})


def hooked_everywhere(patch, part):
    hooks = torch.nn.modules.module._global_forward_hooks
    patch.setitem(hooks, 0, lambda module, *rest: hook(module, *rest) if module is part else None)


def setting(owner, name, value):
    return lambda patch, part: patch.setattr(owner or part, name, value)


F1, F2 = v1.functional, v2.functional
CHANGES = {
    "forward": (v1.CenterCrop(4), setting(v1.CenterCrop, "forward", method)),
    "wraps": (
        v1.CenterCrop(4),
        setting(v1.CenterCrop, "forward", disguised(method, v1.CenterCrop.forward)),
    ),
    "call": (v1.CenterCrop(4), setting(v1.CenterCrop, "__call__", method)),
    "v2": (v2.CenterCrop(4), setting(v2.CenterCrop, "transform", method)),
    "base": (v2.CenterCrop(4), setting(v2.Transform, "forward", lambda _, image: image)),
    "get_params": (
        v1.RandomCrop((10, 12)),
        setting(v1.RandomCrop, "get_params", staticmethod(lambda *_: CORNER)),
    ),
    "another class's": (
        v1.RandomHorizontalFlip(1),
        setting(v1.RandomHorizontalFlip, "forward", v1.RandomVerticalFlip.forward),
    ),
    "functional": (v1.CenterCrop(4), setting(F1, "center_crop", corner)),
    "functional of v2": (
        v2.CenterCrop(4),
        setting(v2.functional._geometry, "_crop_image_pil", corner),
    ),
    "backend": (v1.CenterCrop(4), setting(_functional_pil, "crop", corner)),
    "mock": (v1.CenterCrop(4), setting(F1, "center_crop", mock.Mock(side_effect=corner))),
    "another function": (v1.RandomHorizontalFlip(1), setting(F1, "hflip", F1.vflip)),
    "another of v2": (v2.RandomHorizontalFlip(1), setting(F2, "horizontal_flip", F2.vflip)),
    "instance": (v1.CenterCrop(4), setting(None, "forward", corner)),
    "private": (v2.CenterCrop(4), setting(None, "_call_kernel", lambda _, x, **__: corner(x))),
    "types": (v2.CenterCrop(4), setting(None, "_transformed_types", (torch.Tensor,))),
    "hook": (v1.CenterCrop(4), hooked),
    "global hook": (v1.CenterCrop(4), hooked_everywhere),
    "nested": (v1.RandomApply([v1.CenterCrop(4)], 1), setting(v1.CenterCrop, "forward", method)),
    "container": (v2.Compose([v1.CenterCrop(4)]), setting(v2.Compose, "forward", method)),
    "Lambda": (
        v1.Lambda(lambda image, crop=v1.CenterCrop(4): crop(image)),  # noqa: B008
        setting(v1.Lambda, "__call__", method),
    ),
    "timm": (
        auto_augment.RandAugment([auto_augment.AugmentOp("Invert", 1)], 1),
        setting(auto_augment.AugmentOp, "__call__", method),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_followed_from_the_next_epoch(root, name):
    part, change = CHANGES[name]
    transform = v1.Compose([part, v1.PILToTensor()])
    folder, table = datasets.ImageFolder(root, transform), stoker.open(root)
    sources = folder, Photos(root, transform), table.transform("image", transform).as_tuple()
    loaders = [stoker.DataLoader(each, 2) for each in sources]
    before = images_of(data.DataLoader(folder, 2))
    for loader in loaders:
        same(images_of(loader), before)
    with pytest.MonkeyPatch.context() as patch:
        change(patch, part)
        after = images_of(data.DataLoader(folder, 2))
        assert not torch.equal(after, before)
        for loader in loaders:
            same(images_of(loader), after)
    vars(part).pop("forward", None)
    for loader in loaders:
        same(images_of(loader), before)


def test_a_subclass_with_its_parents_name(root):
    members = {"forward": method, "__module__": v1.CenterCrop.__module__}
    transform = v1.Compose([type("CenterCrop", (v1.CenterCrop,), members)(4), v1.PILToTensor()])
    folder = datasets.ImageFolder(root, transform)
    same(images_of(stoker.DataLoader(folder, 2)), images_of(data.DataLoader(folder, 2)))


@pytest.mark.parametrize(
    ("part", "name", "value"),
    [
        (v2.Pad(2), "fill", 9),
        (v2.RandomRotation((30, 30)), "fill", 9),
        (v2.RandomResizedCrop(4, (1, 1), (1, 1)), "ratio", (2, 2)),
    ],
)
def test_options_that_v2_reads_only_when_it_is_made(root, part, name, value):
    setattr(part, name, value)
    folder = datasets.ImageFolder(root, v1.Compose([part, v1.PILToTensor()]))
    found = []
    for kind in (stoker.DataLoader, data.DataLoader):
        torch.manual_seed(0)
        found.append(images_of(kind(folder, 6)))
    same(*found)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (datasets.folder, "pil_loader", lambda path: Image.open(path).convert("L")),
        (datasets.DatasetFolder, "__getitem__", lambda _, index: (torch.tensor([index]), 0)),
    ],
)
def test_a_patched_dataset(root, monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    for dataset in (datasets.ImageFolder(root, v1.PILToTensor()), Loaded(root)):
        same(images_of(stoker.DataLoader(dataset, 2)), images_of(data.DataLoader(dataset, 2)))


class Loaded(Photos):
    def __init__(self, root):
        super().__init__(root, v1.PILToTensor())

    def __getitem__(self, index):
        return self.transform(datasets.folder.default_loader(self.paths[index])), 0


def test_nothing_is_taken_for_patched_as_it_is_shipped(monkeypatch):
    monkeypatch.setattr(v1.FiveCrop, "forward", method)  # which concerns no other class
    known = [
        *((module, name) for module in (v1, v2) for name in registry.TORCHVISION),
        *(
            (module, name)
            for module in (timm.data.transforms, auto_augment)
            for name in registry.TIMM
        ),
        *((datasets, name) for name in ("ImageFolder", "CIFAR10", "MNIST", "QMNIST", "SVHN")),
        (timm.data, "ImageDataset"),
    ]
    kinds = [getattr(module, name) for module, name in known if hasattr(module, name)]
    assert len(kinds) > 60
    assert not [kind for kind in kinds if not is_as_shipped(kind)]


ROWS = data.TensorDataset(torch.arange(3))
OTHER_LIBRARIES = {
    "a sampler": ((data.RandomSampler(ROWS),), data.RandomSampler, "__iter__", method),
    "its property": ((data.RandomSampler,), data.RandomSampler, "num_samples", property(corner)),
    "what it calls": ((data.RandomSampler,), torch, "randperm", corner),
    "another builtin": ((data.RandomSampler,), torch, "randperm", torch.arange),
    "a partial": ((data.RandomSampler,), torch, "randperm", functools.partial(corner)),
    "a class it uses": ((data.RandomSampler,), torch, "Generator", Photos),
    "a dataset": ((ROWS,), data.TensorDataset, "__getitem__", data.Subset.__getitem__),
    "a new method": ((ROWS,), data.Dataset, "__getitems__", method),
    "a function": ((data.default_collate,), data._utils.collate, "collate", corner),
    "a module's function": ((Image, "open"), Image, "open", disguised(corner, Image.open)),
    "a library's object": ((F1, "hflip"), F1, "hflip", v1.RandomVerticalFlip(1)),
    "a named method": ((Image.Image, "resize"), Image.Image, "resize", method),
    "a compiled library": ((h5py.Dataset,), h5py.Dataset, "__getitem__", mock.Mock()),
}


@pytest.mark.parametrize("name", OTHER_LIBRARIES)
def test_a_patch_in_any_library_is_noticed_until_it_is_undone(name):
    question, *change = OTHER_LIBRARIES[name]
    assert is_as_shipped(*question)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*change, raising=False)
        assert not is_as_shipped(*question)
    assert is_as_shipped(*question)


def test_the_users_code_is_never_as_shipped():
    subclass = type("Sampler", (data.RandomSampler,), {})
    assert not any(map(is_as_shipped, [subclass, subclass(ROWS), corner, disguised(corner, len)]))
