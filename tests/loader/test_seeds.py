"""With `shard` and no `seed`, the order is the ranks' to agree on, and the draws are torch's."""

import json
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data

import stoker
from tests.support import counting, ids


class Noisy(data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return {"i": index, "noise": torch.rand(()).item() + np.random.rand()}


class WithOwnGenerator(Noisy):
    rng = None

    def __getitem__(self, index):
        self.rng = self.rng or np.random.default_rng(data.get_worker_info().seed)
        return {"i": index, "noise": self.rng.random()}


def by_rng(row, rng):
    return {"i": row["i"], "noise": rng.random()}


def by_torch(row):
    return {"i": row["i"], "noise": torch.rand(()).item()}


def lines(folder):
    (folder / "a.jsonl").write_text("".join(f'{{"i": {n}}}\n' for n in range(24)))
    return stoker.stream(folder / "a.jsonl").shuffle(8)


KINDS = {
    "Dataset": lambda _: (Noisy(), {"shuffle": True}),
    "Dataset on a worker": lambda _: (Noisy(), {"shuffle": True, "num_workers": 1}),
    "rng": lambda _: (counting(24).map(by_rng, rng=True), {"shuffle": True}),
    "global generator": lambda _: (counting(24).map(by_torch), {"shuffle": True}),
    "stream": lambda folder: (lines(folder).map(by_rng, rng=True), {}),
    "endless stream": lambda folder: (lines(folder).map(by_torch), {"num_batches": 4}),
}


def sharded(dataset, options, rank=0, **more):
    return stoker.DataLoader(dataset, 3, shard="exact", rank=rank, world_size=2, **options, **more)


def run(loader, seed):
    torch.manual_seed(seed)
    batches = list(loader)
    return ids(batches), ids(batches, "noise")


@pytest.mark.parametrize("kind", KINDS)
def test_torchs_seed_decides_the_draws_and_not_the_order(tmp_path, kind):
    made = KINDS[kind](tmp_path)
    first, again, other = (run(sharded(*made), seed) for seed in (1, 1, 2))
    assert first == again and first[0] == other[0] and not set(first[1]) & set(other[1])
    assert not set(run(sharded(*made, rank=1), 1)[1]) & set(first[1])
    assert sorted(run(sharded(*made, rank=1), 5)[0] + first[0]) == list(range(24))
    given = [run(sharded(*made, seed=0), seed) for seed in (1, 2)]
    assert given[0] == given[1] and given[0][0] == first[0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_brings_its_draws_to_a_process_with_another_seed(tmp_path, kind):
    made = KINDS[kind](tmp_path)
    torch.manual_seed(1)
    next(batches := iter(first := sharded(*made)))
    state, rest = json.loads(json.dumps(first.state_dict())), [*batches, *first]
    torch.manual_seed(2)
    (second := sharded(*made)).load_state_dict(state)
    assert ids([*second, *second], "noise") == ids(rest, "noise")


def test_a_generator_that_is_given_stands_for_torchs():
    first, second, third = (
        run(sharded(Noisy(), {}, generator=torch.Generator().manual_seed(own)), seed)
        for own, seed in ((1, 1), (1, 2), (2, 1))
    )
    assert first == second != third


def test_the_workers_of_different_ranks_have_different_seeds():
    loaders = [sharded(WithOwnGenerator(), {"num_workers": 1}, rank) for rank in (0, 1)]
    assert not set(run(loaders[0], 1)[1]) & set(run(loaders[1], 1)[1])


@pytest.mark.parametrize("options", [{}, {"data_seed": 3}])
@pytest.mark.parametrize("shard", [None, "equal"])
def test_under_accelerate(options, shard):
    import accelerate

    config = accelerate.DataLoaderConfiguration(**options)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)

    def prepared(seed):
        torch.manual_seed(seed)
        return run(accelerator.prepare(stoker.DataLoader(Noisy(), 3, True, shard=shard)), seed)

    first, again, other = map(prepared, (1, 1, 2))
    assert first == again and not set(first[1]) & set(other[1])
    assert (first[0] == other[0]) == bool(options or shard)
    given = accelerator.prepare(stoker.DataLoader(counting(8), 2, rank=1, world_size=2))
    assert ids(given) == [2, 3, 6, 7]


def test_a_loader_that_lightning_has_split():
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

    def rebuilt(seed):
        own = stoker.DataLoader(Noisy(), 3, True, num_batches=4).sampler
        wrapped = DistributedSamplerWrapper(own, num_replicas=2, rank=1)
        return run(stoker.DataLoader(Noisy(), 3, sampler=wrapped, num_batches=4), seed)

    first, other = rebuilt(1), rebuilt(2)
    assert first[0] == other[0] and not set(first[1]) & set(other[1])


@pytest.mark.parametrize("given", [{"rank": 1, "world_size": 2}, {"rank": 0}, {"world_size": 2}])
def test_a_rank_without_shard_is_refused(tmp_path, given):
    for dataset in (counting(24), Noisy(), lines(tmp_path)):
        with pytest.raises(ValueError, match="Pass shard="):
            list(stoker.DataLoader(dataset, 3, **given))
        assert len(ids(stoker.DataLoader(dataset, 3, shard="exact", **given))) in (12, 24)
    with pytest.raises(ValueError, match="leave both out"):
        list(islice(stoker.DataLoader(Noisy(), sampler=range(3), **given), 1))
