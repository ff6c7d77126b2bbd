"""Known datasets as tables give PyTorch's batches, whatever their lists and arrays hold."""

import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import ImageDataset
from torch.utils import data
from torchvision import transforms

import stoker
from stoker.datasets.known.columns import Column
from tests.datasets.known.support import assert_as_pytorch, assert_same_epoch, is_known

LABELS = {
    "ints": lambda n: list(range(n)),
    "a float among ints": lambda n: [*range(n - 1), 0.5],
    "floats": lambda n: [row / 2 for row in range(n)],
    "small array": lambda n: np.arange(n, dtype="u1"),
    "tensor": lambda n: torch.arange(n) / 2,
    "list of tensors": lambda n: list(torch.arange(n)),
}


@pytest.mark.parametrize("collate_fn", [None, lambda samples: repr(samples)])
@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("name", ["MNIST", "CIFAR10"])
def test_labels_of_any_type(images, name, labels, collate_fn):
    dataset = images(name)
    dataset.targets = LABELS[labels](len(dataset))
    assert is_known(dataset)
    assert_same_epoch(dataset, collate_fn=collate_fn)


def test_soft_labels(images):
    dataset = images("CIFAR10")
    dataset.targets = torch.rand(len(dataset), 3)
    assert_same_epoch(dataset)


@pytest.mark.parametrize("target_transform", [None, abs])
def test_timm_skips_a_bad_image_and_numbers_a_missing_class(images, target_transform):
    folder = images("ImageFolder")
    dataset = ImageDataset(folder.root, transform=folder.transform)
    dataset.target_transform = target_transform
    samples = dataset.reader.samples
    samples[1] = samples[1][0], None
    with open(samples[7][0], "wb") as file:
        file.write(b"no image")
    assert is_known(dataset)
    assert_as_pytorch(lambda kind: list(kind(dataset, 3)))


def test_a_bad_image_is_named(images):
    dataset = images("ImageFolder")
    with open(path := dataset.samples[7][0], "wb") as file:
        file.write(b"no image")
    with pytest.raises(stoker.DataError) as caught:
        list(stoker.DataLoader(data.Subset(dataset, [0, 7]), 2))
    assert caught.value.path == path


def test_images_of_two_sizes_raise_as_under_pytorch(images):
    dataset = images("ImageFolder")
    dataset.transform.transforms.pop(0)
    Image.new("RGB", (5, 5)).save(dataset.samples[1][0])
    with pytest.raises(RuntimeError, match="equal size"):
        list(stoker.DataLoader(dataset, 2))


def test_too_many_pixels_raise_as_under_pytorch(images):
    dataset = images("ImageFolder")
    with open(dataset.samples[1][0], "wb") as file:
        file.write(b"P5 20000 20000 255 ")
    with pytest.raises(Image.DecompressionBombError):
        list(stoker.DataLoader(dataset, 2))


def test_one_batch_looks_at_few_samples(images, monkeypatch):
    dataset, looked_up = images("ImageFolder"), []
    dataset.samples = dataset.samples * 1000
    items = Column.items
    monkeypatch.setattr(Column, "items", lambda x, rows: looked_up.extend(rows) or items(x, rows))
    assert_as_pytorch(lambda kind: next(iter(kind(dataset, 4))))
    assert 8 <= len(looked_up) < 20


def test_members_that_share_a_transform_with_state(images):
    members = [images("ImageFolder"), images("MNIST")]

    def program(kind):
        calls = itertools.count()
        counting = transforms.Compose([transforms.Lambda(lambda _: next(calls))])
        for member in members:
            member.transform = counting
        wrappers = data.ConcatDataset(members), data.StackDataset(members[0], members[0])
        return [list(kind(each, 4, shuffle=True)) for each in wrappers]

    assert_as_pytorch(program)


def test_members_that_share_a_known_transform_stay_a_table(images):
    dataset = images("CIFAR10")
    dataset.transform.transforms.insert(0, transforms.RandomHorizontalFlip())
    assert is_known(data.ConcatDataset([dataset, dataset]))
