"""Loaders whose batches and saved states are pinned to those of a release.

`python -m tests.released COMMIT` records what the installed Stoker gives, as
`fixtures/released-COMMIT.json`. Run it with that commit checked out, and never edit the result.
So this file uses public names only, and its data comes from arithmetic and not from a generator.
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
from torchvision import transforms as v1
from torchvision.transforms import v2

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
    """Images that are steep enough for another crop to show, and smooth enough to resize."""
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


def draw_for_batch(batch, rng):
    return {**batch, "draws": rng.integers(1000, size=len(batch["i"]))}


def global_draws(number):
    return [int(number), random.randrange(99), np.random.randint(99), int(torch.randint(99, ()))]


def draw_globally(row):
    return {"draws": global_draws(row["i"])}


def add_image(row):
    return {"x": ramps()[row["i"] % ROWS]}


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


def augmented(*parts, source=None):
    source = stoker.open({"x": ramps()[:4]}) if source is None else source
    return loader(source.transform(next(iter(source.fields)), v2.Compose(parts)), batch_size=2)


def accelerated(dataset, **options):
    import accelerate

    return accelerate.Accelerator(cpu=True).prepare(loader(dataset, **options))


def rank(number, world, shard="equal"):
    return {"rank": number, "world_size": world, "shard": shard}


FLOATS = v2.ToDtype(torch.float32), v2.Normalize([1.0] * 3, [0.5] * 3)

# Each takes the folder of `write_sources`. All their batches in two epochs are pinned.
DRAWS = {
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
    "crop of a crop": lambda f: loader(grid(f).crop("data", (4, 4)).crop("data", (1, 1))),
    "crop after select and subset": lambda f: loader(
        grid(f).select({"x": "data"}).subset(slice(3, 15)).crop("x", (1, 1))
    ),
    "crop after open's fields": lambda f: loader(
        stoker.open(f / "grid.npy", {"x": "data"}).crop("x", (1, 1))
    ),
    "crop after cache and window": lambda f: loader(
        grid(f).cache().window({"data": [0, 1]}).crop("data", (1, 1))
    ),
    "window of crops": lambda f: loader(grid(f).crop("data", (1, 1)).window({"data": [-1, 1]})),
    "crops on both sides of a join": lambda f: loader(
        grid(f).crop("data", (1, 1)).join(grid(f).select({"y": "data"}).crop("y", (1, 1)))
    ),
    "crop after concat": lambda f: loader(
        stoker.concat([grid(f), grid(f).select(["data"])]).crop("data", (1, 1))
    ),
    "crop after nested concats": lambda f: loader(
        stoker.concat([stoker.concat([grid(f), grid(f)]), grid(f)]).crop("data", (1, 1)),
        num_batches=3,
    ),
    "rng, twice": lambda _: loader(counting().map(draw, rng=True).map(draw, rng=True)),
    "rng for a batch": lambda _: loader(counting().map(draw_for_batch, batched=True, rng=True)),
    "rng after a join by key": lambda _: loader(
        counting().join({"k": np.arange(8)}, on="group").map(draw, rng=True)
    ),
    "rng after lookup and pad": lambda f: loader(
        stoker.open(f / "0.jsonl").lookup("words", ["a", "b"]).pad("words", 2).map(draw, rng=True)
    ),
    "rng on a worker": lambda _: loader(counting().map(draw, rng=True), num_workers=1),
    "global generators in map": lambda _: loader(counting().map(draw_globally)),
    "global generators in a Dataset": lambda _: loader(Noisy()),
    "crop, flips and normalisation": lambda _: augmented(
        v2.RandomCrop(4, padding=2), v2.RandomHorizontalFlip(), v2.RandomVerticalFlip(), *FLOATS
    ),
    "v1's crop and flip": lambda _: augmented(
        v1.RandomCrop(4, padding=1, padding_mode="reflect"), v1.RandomHorizontalFlip()
    ),
    "erasing": lambda _: augmented(v2.CenterCrop(5), v2.RandomErasing(1.0, (0.1, 0.4))),
    "erasing with noise": lambda _: augmented(
        v2.CenterCrop(4), *FLOATS, v2.RandomErasing(1.0, (0.1, 0.4), value="random")
    ),
    "resized crops": lambda _: augmented(v2.RandomResizedCrop(3), v2.RandomHorizontalFlip()),
    "resized crops of files": lambda f: augmented(
        v1.RandomResizedCrop(3), v1.RandomVerticalFlip(), source=stoker.open(f / "photos")
    ),
    "transform after a crop": lambda _: augmented(
        v2.RandomCrop(3), source=stoker.open({"x": ramps()[:4]}).crop("x", (8, 8))
    ),
    "stream": lambda f: loader(lines(f).select(["i"]).shuffle(10)),
    "stream, repeated": lambda f: loader(lines(f).select(["i"]).shuffle(5).repeat(2)),
    "stream on ranks": lambda f: loader(lines(f).select(["i"]).shuffle(8), **rank(1, 2, "exact")),
    "stream on more ranks than files": lambda f: loader(
        lines(f).select(["i"]).shuffle(8), num_batches=5, **rank(2, 4)
    ),
    "stream with rng round a filter": lambda f: loader(
        lines(f)
        .select(["i"])
        .map(draw, rng=True)
        .filter(lambda row: row["draw1"] < 300)
        .shuffle(6)
        .map(draw, rng=True)
    ),
    "stream with a transform": lambda f: augmented(
        v2.RandomCrop(2), source=lines(f).filter(lambda row: row["i"] < 4).map(add_image)
    ),
    "stream from a reader": lambda f: loader(
        stoker.stream(f / "*.jsonl", reader=read_lines).shuffle(9).map(draw_globally)
    ),
}

# A state from the middle of the second epoch of each is pinned, with the batches after it.
STATES = {
    name: DRAWS[name]
    for name in [
        "shuffle",
        "weights",
        "num_batches",
        "block",
        "block, on ranks",
        "shards without a seed",
        "torch's sampler",
        "crop after select and subset",
        "rng after lookup and pad",
        "global generators in a Dataset",
        "stream",
        "stream on ranks",
        "stream on more ranks than files",
        "stream with rng round a filter",
        "stream from a reader",
    ]
} | {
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
        found = {f"draws: {name}": two_epochs(make(folder)) for name, make in DRAWS.items()}
        found |= {f"state: {name}": interrupted(make(folder)) for name, make in STATES.items()}
    entries = (f'"{key}": {json.dumps(found[key], separators=",:")}' for key in found)
    (FIXTURES / f"released-{commit}.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")


if __name__ == "__main__":
    record(sys.argv[1])
