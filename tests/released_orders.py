"""Loaders whose orders and saved states are pinned to those of ef6e1d2. No draw is pinned.

`python -m tests.released_orders ef6e1d2` records them, with that commit installed. Never edit the
result. A state holds checksums of its files, and a library's bytes change with its version, so the
Parquet and netCDF files are fixtures too.
"""

import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import torch
import transformers

import stoker
from tests.released import FIXTURES, ROWS, interrupted, loader, rank, two_epochs, write_sources
from tests.servers import Server

LENGTHS = [2 + n * 7 % 11 for n in range(40)]
DOCUMENTS = [[n + 1] * length for n, length in enumerate(LENGTHS)]
KINDS = [["eel", "cat", "dog"][n * n % 3] for n in range(ROWS)]


def write_more_sources(folder):
    write_sources(folder)
    np.save(folder / "rows.npy", np.arange(ROWS))
    for name, rows in {"a": range(50), "b": range(50, 60), "c": range(60, 85)}.items():
        lines = (json.dumps({"i": n, "input_ids": DOCUMENTS[n % 40]}) + "\n" for n in rows)
        (folder / f"uneven-{name}.ndjson").write_bytes("".join(lines).encode())
    lines = ["i,code\n", *(f"{n},{n:03}\n" for n in range(ROWS))]
    (folder / "codes.csv").write_bytes("".join(lines).encode())


def numbered(first, count):
    return stoker.open({"i": np.arange(first, first + count)})


def documents():
    return stoker.open({"input_ids": DOCUMENTS})


def uneven(at, field="i"):
    return stoker.stream(at.folder / "uneven-*.ndjson", [field])


def even(at):
    return stoker.stream(at.folder / "*.jsonl", ["i"])


def mixture(**options):
    return stoker.mix({"a": numbered(0, 17), "b": numbered(100, 6)}, [0.7, 0.3], **options)


def by_length(**options):
    return loader(documents().pad("input_ids"), by_length="input_ids", **options)


def frame():
    return pd.DataFrame({"i": range(ROWS), "kind": pd.Categorical(KINDS), "text": KINDS})


def other_kinds():
    return frame().assign(kind=pd.Categorical(["ant", "eel"] * (ROWS // 2)))


def in_bucket(at, name, opener=stoker.open):
    return opener(f"{at.server.url}/{name}", storage_options=at.server.options)


def only_rows(table, **options):
    return loader(table.select(["i"]), **options)


class Trainer(stoker.TrainerMixin, transformers.Trainer):
    pass


class Model(torch.nn.Module):
    """Notes the first token of each row, which tells the rows apart."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def forward(self, input_ids):
        self.seen.append(input_ids[:, 0].tolist())
        return {"loss": self.weight * 0}


def trainer(at, dataset, **options):
    usual = {"num_train_epochs": 2, "save_steps": 13, "disable_tqdm": True, "use_cpu": True}
    args = transformers.TrainingArguments(
        at.output, per_device_train_batch_size=4, report_to=[], **usual | options
    )
    return Trainer(Model(), args, train_dataset=dataset)


# Each takes the folder of `write_more_sources`, a server of that folder, and a folder for output.
LOADERS = {
    "mix": lambda _: loader(mixture(), shuffle=False),
    "mix, shuffled": lambda _: loader(mixture(rows=40, seed=3)),
    "mix on ranks": lambda _: loader(mixture(rows=50), seed=None, **rank(1, 3)),
    "mix of streams": lambda at: loader(
        stoker.mix([even(at).shuffle(8), uneven(at)], [1, 2], rows=60, seed=2)
    ),
    "mix of streams on ranks": lambda at: loader(
        stoker.mix([even(at).shuffle(8), even(at)], [3, 1], rows=90), num_batches=6, **rank(2, 3)
    ),
    "pack": lambda _: loader(documents().pack("input_ids", 16)),
    "pack with split": lambda _: loader(documents().pack("input_ids", 8, split=True), **rank(0, 2)),
    "pack, then split": lambda _: loader(documents().pack("input_ids", 12).split([0.7, 0.3])[0]),
    "pack in a stream": lambda at: loader(uneven(at, "input_ids").shuffle(9).pack("input_ids", 24)),
    "pack with split in a stream": lambda at: loader(
        uneven(at, "input_ids").pack("input_ids", 24, split=True)
    ),
    "by_length": lambda _: by_length(),
    "by_length in order": lambda _: by_length(shuffle=False),
    "by_length with max_tokens": lambda _: by_length(batch_size=1, max_tokens=32),
    "by_length on ranks": lambda _: by_length(batch_size=3, drop_last=True, **rank(1, 2)),
    "stratified split": lambda _: only_rows(
        stoker.open(frame()).split([0.7, 0.3], seed=1, stratify="kind")[0]
    ),
    "split of windows": lambda at: loader(
        stoker.open(at.folder / "*.jsonl", ["i"]).window({"i": [0, 2]}).split([2, 1], by="_file")[0]
    ),
    "pandas": lambda _: only_rows(stoker.open(frame())),
    "polars": lambda _: only_rows(
        stoker.open(pl.from_pandas(frame()).cast({"text": pl.Categorical}).reverse())
    ),
    "Arrow": lambda _: only_rows(stoker.open(pa.Table.from_pandas(frame()))),
    "Hugging Face": lambda _: only_rows(
        stoker.open(datasets.Dataset.from_dict({"i": range(ROWS), "text": KINDS}).sort("text"))
    ),
    "Hugging Face as a Dataset": lambda _: loader(datasets.Dataset.from_dict({"i": range(ROWS)})),
    "frames with other categories": lambda _: only_rows(
        stoker.concat([stoker.open(frame()), stoker.open(other_kinds())])
    ),
    "partitioned Parquet": lambda _: only_rows(stoker.open(FIXTURES / "lake")),
    "partitioned Parquet as a stream": lambda _: only_rows(stoker.stream(FIXTURES / "lake")),
    "packed netCDF": lambda _: only_rows(stoker.open(FIXTURES / "packed.nc")),
    "CSV with leading zeros": lambda at: only_rows(stoker.open(at.folder / "codes.csv")),
    "uneven files": lambda at: loader(uneven(at).shuffle(6), **rank(1, 2, "exact")),
    "bucket": lambda at: loader(in_bucket(at, "rows.npy")),
    "bucket of files": lambda at: only_rows(in_bucket(at, "*.jsonl"), **rank(0, 2)),
    "bucket of images": lambda at: loader(in_bucket(at, "photos").select(["_index"]), batch_size=1),
    "bucket as a stream": lambda at: only_rows(in_bucket(at, "*.jsonl", stoker.stream).shuffle(7)),
    "web": lambda at: loader(stoker.open(f"{at.server.web}/rows.npy?token=abc")),
    "the Trainer's loader": lambda at: trainer(
        at, documents().pad("input_ids"), data_seed=5
    ).get_train_dataloader(),
}

# Only states are pinned of these: a rank that repeats its own files favours the small ones.
UNEVEN = {
    "uneven files, repeated": lambda at: loader(
        uneven(at).shuffle(6).repeat(), num_batches=12, **rank(1, 2)
    ),
    "mix of uneven files on ranks": lambda at: loader(
        stoker.mix([even(at), uneven(at)], [1, 2], rows=200), num_batches=12, **rank(1, 2)
    ),
}

# The Trainer saves no state of a loader. It resumes by the number of steps.
TRAINERS = {
    "random": lambda at: trainer(at, documents().pad("input_ids")),
    "by length": lambda at: trainer(
        at, documents().pad("input_ids"), train_sampling_strategy="group_by_length", data_seed=1
    ),
    "packed": lambda at: trainer(at, documents().pack("input_ids", 12), num_train_epochs=3),
    "Dataset": lambda at: trainer(
        at, datasets.Dataset.from_dict({"input_ids": [[n] for n in range(40)]}), seed=3
    ),
    "stream": lambda at: trainer(
        at, uneven(at, "input_ids").shuffle(9).pad("input_ids"), max_steps=24
    ),
}


def trained(made, checkpoint=None):
    made.train(checkpoint)
    return made.model.seen


def record(commit):
    with tempfile.TemporaryDirectory() as name, Server(folder := Path(name)) as server:
        write_more_sources(folder)
        at = SimpleNamespace(folder=folder, server=server, output=folder / "output")
        found = {f"order: {name}": two_epochs(make(at)) for name, make in LOADERS.items()}
        found |= {f"state: {n}": interrupted(make(at)) for n, make in (LOADERS | UNEVEN).items()}
        found |= {f"Trainer: {name}": trained(make(at)) for name, make in TRAINERS.items()}
    entries = (f'"{key}": {json.dumps(found[key], separators=",:")}' for key in found)
    (FIXTURES / f"released-{commit}.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")


if __name__ == "__main__":
    record(sys.argv[1])
