"""Loaders whose orders, splits and saved states are pinned to those of a release.

`python -m tests.released COMMIT` records what the installed Stoker gives, as
`fixtures/released-COMMIT.json`. Run it with that commit checked out, and never edit the result.
So this file uses public names only, and its data comes from arithmetic and not from a generator.
Random draws hold only within a release, so batches are compared by `without_draws`.
"""

import json
import random
import sys
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils import data

import stoker

FIXTURES = Path(__file__).parent / "fixtures"
ROWS = 24


def write_sources(folder):
    np.save(folder / "grid.npy", np.arange(ROWS * 30).reshape(ROWS, 5, 6))
    for part in range(3):
        rows = range(part * 20, part * 20 + 20)
        lines = (json.dumps({"i": n, "words": ["a", "b"][: n % 3]}) + "\n" for n in rows)
        (folder / f"{part}.jsonl").write_bytes("".join(lines).encode())
    (folder / "photos").mkdir()
    for number, image in enumerate(ramps()[:4]):
        Image.fromarray(image.transpose(1, 2, 0)).save(folder / f"photos/{number}.png")


def ramps():
    """Small images, each a little brighter than the one before."""
    number, channel, y, x = np.indices((ROWS, 2, 12, 12))
    planes = np.where(channel, x, y) * 20 + number
    return np.concatenate([planes, planes[:, :1]], axis=1).astype(np.uint8)


def counting():
    return stoker.open({"i": np.arange(ROWS), "group": np.arange(ROWS) // 3})


def grid(folder):
    return stoker.open(folder / "grid.npy")


def lines(folder):
    return stoker.stream(folder / "*.jsonl")


def draw(row, rng):
    return {**row, f"draw{len(row)}": int(rng.integers(1000))}


def global_draws(number):
    return [int(number), random.randrange(99), np.random.randint(99), int(torch.randint(99, ()))]


def draw_globally(row):
    return {"draws": global_draws(row["i"])}


def read_lines(path):
    return ({"i": json.loads(line)["i"]} for line in Path(path).read_text().splitlines())


class Chunked:
    shape, dtype, chunks = (96,), np.dtype("i8"), (4,)

    def __getitem__(self, index):
        return np.arange(96)[index]


class Noisy(data.Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return torch.tensor(global_draws(index))


class Counter(data.IterableDataset):
    def __iter__(self):
        return iter(range(ROWS))


class Rotating(data.Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return ROWS

    def __iter__(self):
        return iter(np.roll(range(ROWS), 5 * self.epoch).tolist())


class OnTorchsGenerator(data.Sampler):
    def __len__(self):
        return ROWS

    def __iter__(self):
        return iter(torch.randperm(ROWS).tolist())


def loader(dataset, **options):
    shuffles = "sampler" not in options and not isinstance(dataset, data.IterableDataset)
    usual = {"batch_size": 4, "shuffle": shuffles or None, "seed": 7}
    return stoker.DataLoader(dataset, **usual | options)


def accelerated(dataset, **options):
    import accelerate

    return accelerate.Accelerator(cpu=True).prepare(loader(dataset, **options))


def rank(number, world, shard="equal"):
    return {"rank": number, "world_size": world, "shard": shard}


# Each takes the folder of `write_sources`. Their rows in two epochs are pinned.
ORDERS = {
    "shuffle": lambda _: loader(counting()),
    "shuffle, another seed": lambda _: loader(counting(), seed=2**40 + 1, drop_last=True),
    "weights": lambda _: loader(counting(), weights=np.arange(ROWS), shuffle=None),
    "num_batches": lambda _: loader(counting(), num_batches=4),
    "block": lambda _: loader(stoker.open({"i": Chunked()}), shuffle="block"),
    "block, on ranks": lambda _: loader(
        stoker.open({"i": Chunked()}), shuffle="block", **rank(1, 2)
    ),
    "equal shards": lambda _: loader(counting(), **rank(4, 5)),
    "exact shards": lambda _: loader(counting(), **rank(4, 5, "exact")),
    "shards without a seed": lambda _: loader(counting(), seed=None, **rank(1, 2)),
    "torch's sampler": lambda _: loader(counting(), sampler=data.SubsetRandomSampler(range(9))),
    "split": lambda _: loader(counting().split([0.7, 0.3], seed=3)[1], shuffle=False),
    "split by a field": lambda _: loader(counting().split([5, 3], by="group")[1], shuffle=False),
    "split by file": lambda f: loader(
        stoker.open(f / "*.jsonl", ["i"]).split([2, 1], by="_stem")[1]
    ),
    "crop": lambda f: loader(grid(f).crop("data", (1, 2), count=2)),
    "stream": lambda f: loader(lines(f).select(["i"]).shuffle(10)),
    "stream, repeated": lambda f: loader(lines(f).select(["i"]).shuffle(5).repeat(2)),
    "stream on ranks": lambda f: loader(lines(f).select(["i"]).shuffle(8), **rank(1, 2, "exact")),
    "stream on more ranks than files": lambda f: loader(
        lines(f).select(["i"]).shuffle(8), num_batches=5, **rank(2, 4)
    ),
    "stream from a reader": lambda f: loader(
        stoker.stream(f / "*.jsonl", reader=read_lines).shuffle(9).map(draw_globally)
    ),
}

# A state from the middle of the second epoch of each is pinned, with the batches after it.
STATES = {
    name: ORDERS[name]
    for name in [
        "shuffle",
        "weights",
        "num_batches",
        "block",
        "block, on ranks",
        "shards without a seed",
        "torch's sampler",
        "stream",
        "stream on ranks",
        "stream on more ranks than files",
        "stream from a reader",
    ]
} | {
    "crop after select and subset": lambda f: loader(
        grid(f).select({"x": "data"}).subset(slice(3, 15)).crop("x", (1, 1))
    ),
    "rng after lookup and pad": lambda f: loader(
        stoker.open(f / "0.jsonl").lookup("words", ["a", "b"]).pad("words", 2).map(draw, rng=True)
    ),
    "global generators in a Dataset": lambda _: loader(Noisy()),
    "stream with rng round a filter": lambda f: loader(
        lines(f)
        .select(["i"])
        .map(draw, rng=True)
        .filter(lambda row: row["draw1"] < 300)
        .shuffle(6)
        .map(draw, rng=True)
    ),
    "table without a seed": lambda f: loader(grid(f).crop("data", (1, 1)), seed=None),
    "drawn seed": lambda _: loader(counting(), seed=None, num_batches=5),
    "TensorDataset": lambda _: loader(data.TensorDataset(torch.arange(ROWS)), seed=None),
    "Dataset without a seed": lambda _: loader(list(range(ROWS)), seed=None),
    "Dataset on ranks": lambda _: loader(Noisy(), **rank(1, 2)),
    "IterableDataset": lambda _: loader(Counter()),
    "DistributedSampler": lambda _: loader(
        counting(), sampler=data.DistributedSampler(range(ROWS), 2, 1), seed=None
    ),
    "sampler with an epoch": lambda _: loader(counting(), sampler=Rotating()),
    "sampler on torch's generator": lambda _: loader(
        counting(), sampler=OnTorchsGenerator(), seed=None
    ),
    "Accelerate": lambda _: accelerated(counting().map(draw, rng=True), seed=None),
    "Accelerate with a seed": lambda _: accelerated(Noisy()),
    "Accelerate over a stream": lambda f: accelerated(lines(f).select(["i"]).shuffle(9), seed=None),
}


def plain(batch):
    """As JSON values. Floats keep three decimals."""
    if isinstance(batch, dict):
        return {name: plain(values) for name, values in batch.items()}
    if isinstance(batch, list | tuple):
        return [plain(part) for part in batch]
    return (batch.double().round(decimals=3) if batch.is_floating_point() else batch).tolist()


def without_draws(batch):
    """A plain batch, with only what says which rows it holds."""
    if isinstance(batch, list):  # of a Dataset, whose `Noisy` samples start with their row
        is_noisy = np.shape(batch)[1:] == (4,) and len(batch) > 1
        return [sample[0] for sample in batch] if is_noisy else batch
    if "draws" in batch:
        return [sample[0] for sample in batch["draws"]]
    for name in batch.keys() & {"data", "x"}:  # crops of the grid, whose rows hold 30 numbers each
        return (np.array(batch[name]) // 30).tolist()
    return {name: values for name, values in batch.items() if not name.startswith("draw")}


def two_epochs(made):
    return [plain(batch) for _ in range(2) for batch in made]


def after_state(made, batches):
    """The rest of an epoch, and the next one too if it follows from a seed."""
    rest = [plain(batch) for batch in batches]
    if made.state_dict().get("seed") is None:
        return rest
    made.set_epoch(2)
    return rest + [plain(batch) for batch in made]


def interrupted(made):
    list(made)
    made.set_epoch(1)
    batches = iter(made)
    list(islice(batches, 2))
    return {"state": made.state_dict(), "following": after_state(made, batches)}


def record(commit):
    with tempfile.TemporaryDirectory() as name:
        write_sources(folder := Path(name))
        found = {f"order: {name}": two_epochs(make(folder)) for name, make in ORDERS.items()}
        found |= {f"state: {name}": interrupted(make(folder)) for name, make in STATES.items()}
    entries = (f'"{key}": {json.dumps(found[key], separators=",:")}' for key in found)
    (FIXTURES / f"released-{commit}.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")


if __name__ == "__main__":
    record(sys.argv[1])
