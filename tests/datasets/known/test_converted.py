"""A known dataset's table is used for as long as it is right, and no longer."""

import itertools

import pytest
import torch
from torch.utils import data
from torchvision import transforms

import stoker
from stoker.datasets.fetcher import FetchOptions
from stoker.datasets.known.fetcher import fetcher_for
from stoker.datasets.plain import PlainFetcher
from stoker.datasets.scaling import apply_scalings
from stoker.order.jobs import RowJob
from tests.datasets.known.support import assert_as_pytorch
from tests.support import same

BETWEEN_EPOCHS = {
    "labels": lambda x: x.targets.__setitem__(slice(None), x.targets.flip(0)),
    "labels of another type": lambda x: setattr(x, "targets", x.targets.tolist()),
    "pixels": lambda x: x.data.numpy()[3].fill(9),
    "other memory": lambda x: x.data.set_(x.data.flip(0)),
    "a setting": lambda x: setattr(x.transform.transforms[0], "size", (2, 2)),
}


@pytest.mark.parametrize("change", BETWEEN_EPOCHS)
def test_a_change_between_epochs_is_read_in_bulk(images, monkeypatch, change):
    monkeypatch.setattr(PlainFetcher, "fetch", None)

    def program(kind):
        loader = kind(dataset := images("MNIST"), 7, shuffle=True)
        first = list(loader)
        BETWEEN_EPOCHS[change](dataset)
        return first, list(loader)

    assert_as_pytorch(program)


def test_a_list_that_grows_between_epochs(images):
    def program(kind):
        folder = images("ImageFolder")
        loader = kind(data.Subset(folder, [0, -1]), 2)
        first = list(loader)
        folder.samples.append(folder.samples[5])
        return first, list(loader)

    assert_as_pytorch(program)


def test_an_unchanged_dataset_is_converted_once(images):
    dataset = data.Subset(images("CIFAR10"), [3, 1])
    first = fetcher_for(dataset, FetchOptions())
    assert fetcher_for(dataset, FetchOptions(), first).conversion is first.conversion


def test_draws_depend_on_no_worker_write_or_resuming(images):
    dataset = images("CIFAR10")
    dataset.transform.transforms[0] = transforms.RandomCrop(4)

    def make(**options):
        return stoker.DataLoader(dataset, 4, shuffle=True, seed=3, **options)

    expected = [batch[0] for batch in make()]
    same([batch[0] for batch in make(num_workers=1)], expected)
    same([batch[0] for batch in make(num_workers=1, worker_init_fn=abs)], expected)
    loader, found = make(), []
    for batch in itertools.islice(loader, 5):
        found.append(batch[0])
        dataset.targets[:] = [label + 1 for label in dataset.targets]
        state = loader.state_dict()
    (resumed := make()).load_state_dict(state)
    same(found + [batch[0] for batch in resumed], expected)


def test_bytes_that_follow_a_change_are_not_scaled_on_the_device(images):
    dataset = images("CIFAR10")
    dataset.transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 2)])
    fetcher = fetcher_for(dataset, FetchOptions(scales_on_device=True))
    job = RowJob(torch.arange(2).numpy(), [0, 2])
    assert fetcher.finish(job, None)[0].dtype == torch.uint8
    for transform in (dataset.transform, transforms.PILToTensor()):
        dataset.transform = transform
        found = apply_scalings(fetcher.finish(job, None), fetcher.traits.scalings)
        same(found, data.default_collate([dataset[0], dataset[1]]), atol=1e-6)


def test_batches_keep_their_form_on_a_device_after_a_change(images):
    dataset = images("CIFAR10")
    dataset.transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 2)])
    batches = iter(stoker.DataLoader(dataset, 4, device="meta"))
    assert next(batches)[0].dtype == torch.float32
    dataset.transform = transforms.PILToTensor()
    pixels, labels = next(batches)
    assert (pixels.dtype, pixels.is_meta, labels.shape) == (torch.uint8, True, (4,))
