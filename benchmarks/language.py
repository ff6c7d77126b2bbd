"""Packing, mixtures and batches by length, for language models."""

import numpy as np
import torch
from torch.utils import data

import stoker
from benchmarks.fragments import load_code
from benchmarks.tables import load_documents
from benchmarks.timing import epochs, stock

LENGTH = 2048


class PackedDocuments(data.Dataset):
    """Holds the documents in memory, and fills each row with them until the next does not fit."""

    def __init__(self, folder):
        column = load_documents(folder).data["input_ids"].combine_chunks()
        lengths = column.value_lengths().to_pylist()
        self.documents = torch.from_numpy(column.values.to_numpy().astype(np.int64)).split(lengths)
        self.rows, room = [], 0
        for number, length in enumerate(lengths):
            if length > room:
                self.rows.append([])
                room = LENGTH
            self.rows[-1].append(number)
            room -= length

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        documents = [self.documents[number] for number in self.rows[index]]
        pieces = {
            "input_ids": documents,
            "position_ids": [torch.arange(len(each)) for each in documents],
            "segment_ids": [torch.full_like(each, n) for n, each in enumerate(documents, 1)],
        }
        padding = torch.zeros(LENGTH - sum(map(len, documents)), dtype=torch.int64)
        return {name: torch.cat([*parts, padding]) for name, parts in pieces.items()}


def packed_pytorch(folder, workers):
    return stock(data.DataLoader(PackedDocuments(folder), 32, True, num_workers=workers))


def packed(folder):
    documents = (
        stoker.open(load_documents(folder), "input_ids").cast({"input_ids": "int64"}).cache()
    )

    def loader():
        return stoker.DataLoader(
            documents.pack("input_ids", LENGTH).select([..., "_row"]), 32, True
        )

    def check(batch):
        for ids, segments, row in zip(
            *map(batch.get, ("input_ids", "segment_ids", "_row")), strict=True
        ):
            assert np.array_equal(ids[segments == 1], documents[int(row)]["input_ids"])
        assert (batch["segment_ids"] == 0).float().mean() < 0.02

    load_code()
    return epochs(loader, check, later=5)


def mixture(folder):
    """The token file as a whole, and as three files that are mixed. Both take turns."""
    tokens = np.memmap(folder / "tokens.bin", np.uint16, "r")
    parts = [folder / f"third-{number}.tokens" for number in range(3)]
    for path, part in zip(parts, np.array_split(tokens, 3), strict=True):
        path.exists() or part.tofile(path)

    def rows(path):
        return stoker.open(path, dtype="uint16").window({"data": range(1025)}, stride=1024)

    def rate(table, files):
        def check(batch):
            file = np.memmap(
                files[batch["_source"][0] if "_source" in batch else 0], np.uint16, "r"
            )
            assert np.array_equal(batch["data"][0], file[batch["_row"][0] :][:1025])

        loader = stoker.DataLoader(table, 64, True, seed=0, num_batches=5000)
        return epochs(lambda: loader, check, later=2)["later"]

    mixed = stoker.mix(map(rows, parts), [0.6, 0.3, 0.1]).select([..., "_row", "_source"])
    alone = rows(folder / "tokens.bin").select([..., "_row"])
    turns = [(rate(mixed, parts), rate(alone, [folder / "tokens.bin"])) for _ in range(3)]
    return dict(zip(("mixed", "alone"), np.median(turns, 0).tolist(), strict=True))
