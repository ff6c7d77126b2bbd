"""A Dataset that the training loop changes in mid-epoch gives the batches of PyTorch's loader."""

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms

import stoker
from stoker.datasets.known import changes
from stoker.datasets.plain import PlainFetcher
from tests import vision_files

ROWS = 40


def check(make, change, workers=0, **options):
    """`make` gives a dataset, and `change` gets it with the number of the step."""

    def epochs(kind):
        dataset, seen = make(), []
        torch.manual_seed(0)
        loader = kind(dataset, 3, shuffle=True, num_workers=workers, **options)
        for _ in range(2):
            for step, batch in enumerate(loader):
                seen.append(batch)
                change(dataset, step)
        return seen

    torch.testing.assert_close(epochs(stoker.DataLoader), epochs(data.DataLoader), rtol=0, atol=0)


def tensors(first=0):
    return data.TensorDataset(torch.arange(ROWS * 2.0).view(-1, 2), torch.arange(ROWS) + first)


WRAPPERS = {
    "bare": lambda inner: inner,
    "Subset": lambda inner: data.Subset(inner, list(range(-9, 9))),
    "Subset of an array": lambda inner: data.Subset(inner, np.arange(0, ROWS, 2)),
    "ConcatDataset": lambda inner: data.ConcatDataset([inner, data.Subset(inner, range(9))]),
    "StackDataset": lambda inner: data.StackDataset(a=inner, b=tensors(100)),
}


def innermost(dataset):
    parts = getattr(dataset, "datasets", [getattr(dataset, "dataset", None)])
    inner = parts["a"] if isinstance(parts, dict) else parts[0]
    return dataset if inner is None else innermost(inner)


WRITES = {
    "in place": lambda dataset: dataset.tensors[1].add_(1),
    "through data": lambda dataset: dataset.tensors[0].data.add_(1),
    "through NumPy": lambda dataset: dataset.tensors[0].numpy()[::3].__iadd__(1),
    "replaced": lambda dataset: vars(dataset).update(tensors=[x + 1 for x in dataset.tensors]),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_tensors(wrapper, write):
    check(lambda: WRAPPERS[wrapper](tensors()), lambda x, _: WRITES[write](innermost(x)))


@pytest.mark.parametrize("wrapper", ["bare", "ConcatDataset"])
def test_workers_see_tensors_as_they_were_at_the_start(wrapper):
    write = WRITES["in place"]
    check(lambda: WRAPPERS[wrapper](tensors()), lambda x, _: write(innermost(x)), workers=1)


def relabel(dataset):
    for row in range(0, len(dataset), 2):
        if hasattr(dataset, "samples"):
            dataset.samples[row] = dataset.samples[row - 1][0], dataset.samples[row][1] + 1
        else:
            (dataset.labels if hasattr(dataset, "labels") else dataset.targets)[row] += 1


EDITS = {
    "labels": relabel,
    "transform": lambda x: setattr(x, "transform", transforms.Compose([x.transform, torch.neg])),
    "target_transform": lambda dataset: setattr(dataset, "target_transform", float),
    "a setting": lambda dataset: setattr(dataset.transform.transforms[0], "size", (2, 2)),
    "a new part": lambda dataset: dataset.transform.transforms.append(torch.neg),
}


def at_step_one(edit):
    return lambda dataset, step: step == 1 and edit(innermost(dataset))


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("name", ["MNIST", "CIFAR10", "SVHN", "ImageFolder"])
def test_images(images, name, edit):
    check(lambda: images(name), at_step_one(EDITS[edit]))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_images_inside_wrappers(images, wrapper):
    check(lambda: WRAPPERS[wrapper](images("CIFAR10")), at_step_one(relabel))


@pytest.mark.parametrize("name", ["MNIST", "CIFAR10"])
def test_workers_see_labels_as_they_were_at_the_start(images, name):
    check(lambda: images(name), at_step_one(relabel), workers=1)


@pytest.mark.parametrize("most_copied", [0, 1 << 20])
@pytest.mark.parametrize("name", ["MNIST", "CIFAR10"])
def test_pixels(images, monkeypatch, name, most_copied):
    monkeypatch.setattr(changes, "_MOST_COPIED", most_copied)
    check(lambda: images(name), at_step_one(lambda dataset: dataset.data.__iadd__(1)))


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
@pytest.mark.parametrize("has_images", [False, True])
def test_the_indices_of_a_subset(images, kind, has_images):
    def change(subset, step):
        subset.indices[step] += 1

    check(
        lambda: data.Subset(images("MNIST") if has_images else tensors(), kind(range(20))), change
    )


def test_the_format_of_a_hugging_face_dataset():
    rows = {"x": [0.1] * ROWS, "y": range(ROWS)}
    check(lambda: datasets.Dataset.from_dict(rows), at_step_one(lambda x: x.set_format("torch")))


class Own(data.Dataset):
    def __init__(self):
        self.pixels, self.targets = vision_files.pictures(ROWS, 4, 4, 3), np.arange(ROWS)
        self.transform = transforms.PILToTensor()

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.pixels[index])), self.targets[index]


@pytest.mark.parametrize("name", ["pixels", "targets"])
def test_a_class_that_is_lifted(name):
    assert "is lifted" in stoker.DataLoader(Own(), 3).explain()
    check(Own, lambda dataset, _: getattr(dataset, name).__iadd__(1))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_nothing_is_read_by_sample_without_a_change(images, monkeypatch, wrapper):
    monkeypatch.setattr(PlainFetcher, "fetch", None)
    check(lambda: WRAPPERS[wrapper](images("CIFAR10")), lambda *_: None)
    check(lambda: WRAPPERS[wrapper](tensors()), lambda *_: None)
