"""A loader whose dataset or samplers the training loop changes gives the batches of PyTorch's."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data
from torchvision.transforms import v2

import stoker
from tests.support import counting, ids, same


class Noisy(data.Dataset):
    def __init__(self, length, start=0):
        self.rows = range(start, start + length)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"i": self.rows[index], "noise": torch.rand(1)}


DATASETS = {
    "own": Noisy,
    "tensors": lambda length: data.TensorDataset(torch.arange(length)),
    "table": counting,
}
SAMPLERS = {
    "sequential": data.SequentialSampler,
    "random": data.RandomSampler,
    "own generator": lambda rows: data.RandomSampler(
        rows, generator=torch.Generator().manual_seed(1)
    ),
    "global generator": lambda rows: data.RandomSampler(rows, generator=torch.default_generator),
    "distributed": lambda rows: data.DistributedSampler(rows, 3, 1),
    "weighted": lambda rows: data.WeightedRandomSampler([1] * len(rows), len(rows)),
}


def as_under_pytorch(program):
    def run(kind):
        torch.manual_seed(0)
        return program(kind), torch.rand(1)

    same(run(stoker.DataLoader), run(data.DataLoader))


def resized(name, sampler, sizes, length=60, **options):
    def program(kind):
        dataset = DATASETS[name](length)
        loader, seen = kind(dataset, 4, sampler=SAMPLERS[sampler](dataset), **options), []
        for _ in range(2):
            for number, batch in enumerate(loader):
                seen.append(batch)
                loader.batch_sampler.batch_size = sizes[number % len(sizes)]
        return seen

    return program


@given(
    st.sampled_from(list(DATASETS)),
    st.sampled_from(list(SAMPLERS)),
    st.lists(st.integers(1, 9), min_size=1, max_size=5),
    st.integers(1, 60),
    st.booleans(),
)
def test_batch_size_changes_within_an_epoch(name, sampler, sizes, length, drop_last):
    as_under_pytorch(resized(name, sampler, sizes, length, drop_last=drop_last))


@pytest.mark.parametrize("sampler", ["random", "weighted"])
@pytest.mark.parametrize("name", DATASETS)
def test_batch_size_changes_behind_what_workers_have_been_given(name, sampler):
    as_under_pytorch(resized(name, sampler, [4, 4, 7, 3], num_workers=1))


def test_a_state_counts_the_rows_of_batches_of_both_sizes():
    first, second = (stoker.DataLoader(counting(40), 4, shuffle=True) for _ in range(2))
    begun = [next(batches := iter(first))]
    first.batch_sampler.batch_size = 7
    begun += [next(batches), next(batches)]
    second.load_state_dict(first.state_dict())
    assert len(ids(begun)) == 18 and sorted(ids(begun) + ids(second)) == list(range(40))


@pytest.mark.parametrize("name", DATASETS)
def test_the_sampler_that_counts_is_the_one_in_the_batch_sampler(name):
    def program(kind):
        loader = kind(DATASETS[name](8), 2)
        loader.batch_sampler.sampler = data.SubsetRandomSampler([1, 3, 5, 7])
        object.__setattr__(loader, "sampler", [0, 0, 0])
        return list(loader)

    as_under_pytorch(program)


@pytest.mark.parametrize("kind", [data.RandomSampler, data.BatchSampler])
def test_a_patched_sampler_is_run(monkeypatch, kind):
    list(stoker.DataLoader(Noisy(8), 2, shuffle=True))
    original = kind.__iter__
    monkeypatch.setattr(kind, "__iter__", lambda self: reversed(list(original(self))))
    as_under_pytorch(lambda loader: list(loader(Noisy(8), 2, shuffle=True)))


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_another_dataset_is_put_into_the_loader(workers):
    def program(kind):
        loader = kind(Noisy(8), 4, **workers)
        first = list(loader)
        object.__setattr__(loader, "dataset", Noisy(8, 100))
        return first + list(loader)

    as_under_pytorch(program)


@pytest.mark.parametrize("name", DATASETS)
def test_persistent_workers_sit_out_an_epoch(name):
    def program(kind):
        loader = kind(DATASETS[name](12), 4, shuffle=True, num_workers=1, persistent_workers=True)
        epochs = []
        for count in (1, 0, 0, 1):
            loader.num_workers = count
            epochs.append(list(loader))
        return epochs

    as_under_pytorch(program)


def test_persistent_workers_never_run_the_steps_of_an_earlier_table():
    table = counting(4).map(lambda row: {"i": row["i"] + 10})
    loader = stoker.DataLoader(table, 2, num_workers=1, persistent_workers=True)
    assert ids(loader) == [10, 11, 12, 13]
    object.__setattr__(loader, "dataset", counting(4).map(lambda row: {"i": -row["i"]}))
    assert ids(loader) == (-np.arange(4)).tolist()


def test_persistent_workers_of_a_table_follow_a_change_of_device():
    scale = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.25] * 3)])
    table = stoker.open({"x": np.full((4, 3, 2, 2), 255, np.uint8)}).map(dict).transform("x", scale)
    loader = stoker.DataLoader(table, 4, num_workers=1, persistent_workers=True, device="meta")
    assert [batch["x"].dtype for batch in loader] == [torch.float32]
    loader.device = None
    [batch] = loader
    torch.testing.assert_close(batch["x"], torch.full((4, 3, 2, 2), 2.0))


def test_a_patched_default_collate_is_run(monkeypatch):
    monkeypatch.setattr(data._utils.collate, "default_collate", len)
    as_under_pytorch(lambda kind: list(kind(DATASETS["tensors"](8), 3)))
