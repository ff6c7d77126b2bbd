"""A known dataset is read by its own code whenever that is not the library's."""

import datasets
import pytest
import torch
from torch.utils import data

from tests.datasets.known.support import assert_as_pytorch, assert_same_epoch, is_known


@pytest.fixture(params=["TensorDataset", "CIFAR100", "ImageFolder", "Hugging Face"])
def dataset(request, images):
    if request.param == "TensorDataset":
        return data.TensorDataset(torch.arange(12.0))
    if request.param == "Hugging Face":
        return datasets.Dataset.from_dict({"x": range(12)})
    return images(request.param)


WRAPPERS = {
    "bare": lambda inner: inner,
    "Subset": lambda inner: data.Subset(inner, range(7)),
    "ConcatDataset": lambda inner: data.ConcatDataset([inner, inner]),
    "StackDataset": lambda inner: data.StackDataset(inner, inner),
}


def first_row_only(original):
    return lambda self, index: original(self, [0] * len(index) if type(index) is list else 0)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_getitem_that_is_patched_between_epochs(dataset, wrapper):
    # For CIFAR100 and ImageFolder, this is a base class.
    owner = next(kind for kind in type(dataset).__mro__ if "__getitem__" in vars(kind))

    def program(kind):
        loader = kind(WRAPPERS[wrapper](dataset), 5)
        before = list(loader)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, "__getitem__", first_row_only(owner.__getitem__))
            during = list(loader)
        return before, during, list(loader)

    assert_as_pytorch(program)
    assert is_known(WRAPPERS[wrapper](dataset))


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("where", ["class", "instance", "member", "base class"])
def test_a_getitems_that_is_added(dataset, monkeypatch, wrapper, where):
    outer = WRAPPERS[wrapper](dataset)
    owner = {"class": type(outer), "instance": outer, "member": dataset, "base class": data.Dataset}
    monkeypatch.setattr(owner[where], "__getitems__", lambda *given: given[-1], raising=False)
    assert_same_epoch(outer)


def test_a_patched_concat_dataset(dataset, monkeypatch):
    patched = first_row_only(data.ConcatDataset.__getitem__)
    monkeypatch.setattr(data.ConcatDataset, "__getitem__", patched)
    assert_same_epoch(data.Subset(data.ConcatDataset([dataset] * 2), range(3, 15)))


def patch_in_worker(_):
    kind = type(data.get_worker_info().dataset)
    kind.__getitem__ = first_row_only(kind.__getitem__)


def test_a_patch_by_a_worker_init_fn(dataset):
    assert_same_epoch(dataset, num_workers=1, worker_init_fn=patch_in_worker)


def test_a_dataset_that_is_put_into_the_loader_later(dataset, images):
    first = images("MNIST")

    def program(kind):
        loader = kind(first, 5, sampler=range(8))
        list(loader)
        object.__setattr__(loader, "dataset", dataset)
        return list(loader)

    assert_as_pytorch(program)


def to_channels_last(samples):
    return data.default_collate(samples)[0].contiguous(memory_format=torch.channels_last)


def test_a_memory_format_survives_the_way_from_a_worker(images):
    folder = images("ImageFolder")
    folder.transform.transforms[0].size = (400, 400)  # for batches above a megabyte
    options = {"collate_fn": to_channels_last, "num_workers": 1}
    assert_as_pytorch(lambda kind: [batch.stride() for batch in kind(folder, 4, **options)])
