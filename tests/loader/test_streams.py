"""A stream's readers under a seed, and the steps under which its state loads."""

import json
import random
from functools import partial

import numpy as np
import pytest
import torch

import stoker
from tests.support import ids


def noisy_reader(path):
    for _ in range(300):  # more than a block
        yield {"i": np.random.randint(1 << 30) + random.random() + torch.rand(()).item()}


def shuffling_reader(path):
    yield from ({"i": number} for number in np.random.permutation(600))


@pytest.fixture
def files(tmp_path):
    for number in range(2):
        (tmp_path / f"{number}.jsonl").write_text("".join(f'{{"i": {n}}}\n' for n in range(50)))
    return tmp_path


def test_a_readers_draws_follow_from_seed_epoch_and_file(files):
    def two_epochs(seed=0, **options):
        loader = stoker.DataLoader(
            stoker.stream(files, reader=noisy_reader), 50, seed=seed, **options
        )
        return [ids(batch for batch in loader if np.random.rand() < 2) for _ in range(2)]

    expected = two_epochs()
    assert two_epochs(num_workers=2) == expected != two_epochs(seed=1)
    assert len({*expected[0], *expected[1]}) == 1200
    ranks = [
        two_epochs(shard="exact", rank=rank, world_size=2, num_workers=rank) for rank in (0, 1)
    ]
    assert [first + second for first, second in zip(*ranks, strict=True)] == expected


def test_ranks_that_share_a_file_agree_on_a_readers_shuffle(files):
    stream = stoker.stream(files / "0.jsonl", reader=shuffling_reader)
    loaders = [stoker.DataLoader(stream, 7, shard="exact", rank=n, world_size=2) for n in (0, 1)]
    assert sorted(ids(loaders[0]) + ids(loaders[1])) == list(range(600))


def below(limit, row):
    return row["i"] < limit


STREAMS = [
    lambda stream: stream,
    lambda stream: stream.shuffle(10),
    lambda stream: stream.shuffle(20),
    lambda stream: stream.shuffle(20).repeat(2),
    lambda stream: stream.repeat(2).shuffle(20),
    lambda stream: stream.filter(lambda row: row["i"] % 2),
    lambda stream: stream.filter(lambda row: row["i"] % 3),
    lambda stream: stream.filter(partial(below, 30)),
    lambda stream: stream.filter(partial(below, 40)),
]


@pytest.mark.parametrize("saved", STREAMS)
def test_a_streams_state_loads_under_its_own_steps_only(files, saved):
    def loader(steps):
        return stoker.DataLoader(steps(stoker.stream(files)), 5, seed=0)

    next(batches := iter(first := loader(saved)))
    state, rest = json.loads(json.dumps(first.state_dict())), ids(batches)
    for steps in STREAMS:
        if steps is saved:
            (resumed := loader(lambda stream: saved(stream).map(dict))).load_state_dict(state)
            assert ids(resumed) == rest
        else:
            with pytest.raises(ValueError, match="steps: saved"):
                loader(steps).load_state_dict(state)
        loader(steps).load_state_dict(first.state_dict())  # between epochs, steps may change
