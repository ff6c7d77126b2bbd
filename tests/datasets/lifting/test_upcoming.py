"""A fetcher sees the coming batches of a known order, and nothing else shows that it has looked."""

import threading

import pytest
import torch
from torch.utils import data

import stoker
from stoker.datasets.lifting.fetcher import LiftingFetcher
from tests.support import same

LENGTH = 200
ORDERS = [
    lambda: {"shuffle": True},
    lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    lambda: {"sampler": data.WeightedRandomSampler([1.0] * LENGTH, LENGTH)},
    lambda: {"sampler": data.RandomSampler(range(LENGTH), replacement=True)},
]


class Noisy(data.Dataset):
    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return index, torch.rand(1)


@pytest.fixture
def seen(monkeypatch):
    """The `upcoming` of each batch."""

    def fetch(self, index):
        found.append(self.upcoming)
        return real(self, index)

    found, real = [], LiftingFetcher.fetch
    monkeypatch.setattr(LiftingFetcher, "fetch", fetch)
    return found


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("size", "depth"), [(16, 4), (40, 2)])
def test_the_coming_batches_are_seen(seen, order, size, depth):
    batches = [rows.tolist() for rows, _ in stoker.DataLoader(Noisy(), size, **order())]
    assert seen == [[], *(batches[n + 1 : n + 1 + depth] for n in range(1, len(batches)))]


def test_a_users_sampler_is_not_asked_early(seen):
    list(stoker.DataLoader(Noisy(), 16, sampler=list(range(LENGTH))))
    assert seen and not any(seen)


def test_a_loop_may_replace_the_indices_of_a_subset_sampler():
    sampler = data.SubsetRandomSampler(range(100))
    for number, (rows, _) in enumerate(stoker.DataLoader(Noisy(), 10, sampler=sampler)):
        assert ((rows >= 100) == (number > 3)).all()
        if number == 3:
            sampler.indices = range(100, 200)


def test_one_batch_starts_no_thread():
    before = threading.active_count()
    next(batches := iter(stoker.DataLoader(Noisy(), 16, True)))
    assert batches and threading.active_count() <= before


@pytest.mark.parametrize(
    "order", [*ORDERS, lambda: {"sampler": data.SubsetRandomSampler(range(LENGTH))}]
)
def test_a_loop_may_stop_or_change_the_batch_size(order):
    def run(kind):
        torch.manual_seed(0)
        loader, found = kind(Noisy(), 16, **order()), []
        for stop in (5, None, None):
            for number, batch in enumerate(loader):
                found.append(batch)
                loader.batch_sampler.batch_size += number in (3, 8)
                if number == stop:
                    break
        return found, torch.rand(1, generator=loader.generator)

    same(run(stoker.DataLoader), run(data.DataLoader))


@pytest.mark.parametrize("order", ORDERS)
def test_a_saved_state_is_that_of_the_batches_delivered(order):
    def state(**options):
        torch.manual_seed(0)
        batches = iter(loader := stoker.DataLoader(Noisy(), 16, **order(), **options))
        next(batches), next(batches), next(batches)
        return loader.state_dict()

    assert state() == state(optimize=False)
