"""Samplers of the user's own, whose length may draw, raise or be wrong, and which may fail."""

from itertools import islice

import pytest
import torch
from torch.utils import data

import stoker
from tests.support import counting, ids


class Batches:
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        yield from (rows.tolist() for rows in torch.randperm(12).split(2))

    def __len__(self):
        return self.length(self)


LENGTHS = {
    "counted": lambda sampler: sum(1 for _ in sampler),
    "raising": lambda sampler: 1 // 0,
    "too short": lambda sampler: 3,
    "too long": lambda sampler: 9,
}


@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize("name", LENGTHS)
def test_the_length_changes_neither_rows_nor_draws(name, saves):
    def run(kind):
        torch.manual_seed(0)
        loader, seen = kind(counting(12), batch_sampler=Batches(LENGTHS[name])), []
        for batch in loader:
            seen.append((ids([batch]), torch.rand(()).item()))
            if saves and kind is stoker.DataLoader:
                loader.state_dict()
        return seen

    assert run(stoker.DataLoader) == run(data.DataLoader)


@pytest.mark.parametrize("name", LENGTHS)
def test_a_state_loses_no_rows_whatever_the_length(name):
    def make():
        return stoker.DataLoader(counting(12), batch_sampler=Batches(LENGTHS[name]), seed=0)

    for taken in range(1, 6):
        first, second = make(), make()
        begun = ids(islice(first, taken))
        second.load_state_dict(first.state_dict())
        assert sorted(begun + ids(second)) == list(range(12))


def test_after_the_last_batch_a_state_is_in_the_next_epoch():
    loader = stoker.DataLoader(counting(12), batch_sampler=Batches(LENGTHS["counted"]))
    assert len(ids(islice(loader, 6))) == 12
    assert (loader.state_dict()["epoch"], loader.state_dict()["batch"]) == (1, 0)


def test_an_error_of_the_sampler_is_no_batch():
    def failing():
        yield from (0, 1)
        raise OSError

    first = stoker.DataLoader(counting(4), sampler=failing())
    with pytest.raises(OSError):
        ids(first)
    second = stoker.DataLoader(counting(4), sampler=(row for row in range(4)))
    second.load_state_dict(first.state_dict())
    assert ids(second) == [2, 3]


@pytest.mark.parametrize("replacement", [False, True])
def test_a_random_sampler_without_end(replacement):
    def first_batches(kind):
        torch.manual_seed(0)
        sampler = data.RandomSampler(range(9), replacement, num_samples=10**100)
        return ids(islice(kind(counting(9), 4, sampler=sampler), 5))

    assert first_batches(stoker.DataLoader) == first_batches(data.DataLoader)
