"""Accelerate in one process. test_ranks.py has it on two."""

import copy
import pickle

import accelerate
import pytest
import torch
from accelerate.utils import DataLoaderConfiguration, set_seed

import stoker
from tests.support import counting, ids


def prepared(loader=None, placement=None, **options):
    config = DataLoaderConfiguration(**options)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    loader = stoker.DataLoader(counting(20), 4, True) if loader is None else loader
    return accelerator.prepare(loader, device_placement=placement)


def test_the_order_follows_set_seed_and_a_state_brings_its_own():
    def seeded(seed, **options):
        set_seed(seed)
        return prepared(**options)

    assert ids(seeded(1)) == ids(seeded(1)) != ids(seeded(2))
    assert ids(seeded(1, data_seed=5)) == ids(stoker.DataLoader(counting(20), 4, True, seed=5))
    next(batches := iter(first := seeded(1)))
    (second := seeded(2)).load_state_dict(first.state_dict())
    assert ids(second) + ids(second) == ids(batches) + ids(first)


def on_rank(rank, size=4, **options):
    return prepared(stoker.DataLoader(counting(9), size, rank=rank, world_size=2), **options)


def test_split_batches_and_even_batches():
    def batches(**options):
        return [[batch["i"].tolist() for batch in on_rank(rank, **options)] for rank in range(2)]

    assert batches(split_batches=True) == [[[0, 1], [4, 5], [8]], [[2, 3], [6, 7], [0]]]
    assert batches(even_batches=False) == [[[0, 1, 2, 3], [8]], [[4, 5, 6, 7]]]
    with pytest.raises(ValueError, match="multiple of the 2 ranks"):
        on_rank(0, 3, split_batches=True)


@pytest.mark.parametrize(
    ("default", "own"), [(True, None), (False, None), (True, [False]), (False, [True])]
)
def test_device_placement(monkeypatch, default, own):
    accelerator = accelerate.Accelerator(cpu=True, device_placement=default)
    monkeypatch.setattr(accelerate.PartialState(), "device", torch.device("meta"))
    loader = accelerator.prepare(stoker.DataLoader(counting(4)), device_placement=own)
    assert next(iter(loader))["i"].is_meta == (default if own is None else own[0])


def test_skip_first_batches_keeps_the_device_and_the_order():
    placed = prepared(stoker.DataLoader(counting(20), 4, device="meta"))
    assert [b["i"].is_meta for b in accelerate.skip_first_batches(placed, 3)] == [True] * 2

    whole, cut = (prepared(data_seed=0) for _ in range(2))
    list(whole), list(cut)
    assert ids(accelerate.skip_first_batches(cut, 2)) + ids(cut) == ids(whole)[8:] + ids(whole)
    assert type(copy.copy(cut)) is type(pickle.loads(pickle.dumps(cut))) is cut.__class__


def test_skip_first_batches_refuses_a_stream_that_it_would_reorder(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"i": {n}}}\n' for n in range(6)))
    plain, mixed = stoker.stream(tmp_path), stoker.stream(tmp_path).shuffle(4)
    assert ids(accelerate.skip_first_batches(prepared(stoker.DataLoader(plain, 2)), 2)) == [4, 5]
    with pytest.raises(ValueError, match="load_state"):
        accelerate.skip_first_batches(prepared(stoker.DataLoader(mixed, 2)), 2)
