"""What several test files of this folder need."""

import io
import json
import os
import tarfile
import wave

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from scipy import sparse

import stoker
from tests.support import numbers, same


def tensor(n, *shape):
    return torch.from_numpy(numbers(*(shape or (3, 4)), seed=n))


def one_batch(table):
    [batch] = stoker.DataLoader(table, len(table))
    return batch


def save_all(folder, items, **options):
    for number, item in enumerate(items):  # the length of a name moves the data
        torch.save(item, folder / f"{number}{'_' * 37 * (number % 3)}.pt", **options)
    return folder


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def write_tar(path, members, mode="w", **options):
    with tarfile.open(path, mode, **options) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def streamed_values(source, field, **options):
    return [row[field] for row in stoker.stream(source, **options)]


def write_shards(folder, *columns):
    for number, column in enumerate(columns):
        pq.write_table(pa.table({"x": column}), folder / f"{number}.parquet")
    return folder


def values_of_x(source, **options):
    return stoker.open(source, **options)["x"][:].tolist()


ROWS = [
    {"id": n, "words": ["é\u2028", "b"][: n % 3], "day": "2020-01-02", "score": n / 4}
    for n in range(40)
]


def json_lines(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


def plain(value):
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    return [plain(item) for item in value] if isinstance(value, list) else value


def read_all(path, **options):
    """The rows, which a table in any order and a stream must agree on."""
    table = stoker.open(path, **options)
    rows = [plain(row) for row in table.subset(slice(None, None, -1))][::-1]
    same([plain(row) for row in stoker.stream(path, **options)], rows)
    return rows


def agrees(found, expected):
    """Equal, but that a missing number is NaN."""
    if isinstance(expected, list):
        return (
            isinstance(found, list)
            and len(found) == len(expected)
            and all(map(agrees, found, expected))
        )
    if isinstance(expected, dict):
        return list(found) == list(expected) and agrees(
            list(found.values()), list(expected.values())
        )
    if expected is None or expected != expected:
        return found is expected or found != found
    return found == expected and isinstance(found, bool) == isinstance(expected, bool)


def write_one_row_each(folder, names):
    """Writes each file with one row, in the format that its extension names."""
    for number, name in enumerate(names.split(",")):
        path, frame = folder / name, pd.DataFrame({"n": [number], "m": [0]})
        path.parent.mkdir(parents=True, exist_ok=True)
        match path.suffix:
            case ".parquet":
                frame.to_parquet(path)
            case ".csv":
                frame.to_csv(path, index=False)
            case ".jsonl" | ".json":
                path.write_text(json.dumps({"n": number}) + "\n")
            case ".npy":
                np.save(path, [number])
            case ".png" | ".jpg":
                Image.new("RGB", (2, 2)).save(path)
            case ".wav":
                with wave.open(str(path), "wb") as file:
                    file.setparams((1, 2, 16000, 0, "NONE", ""))
                    file.writeframes(np.array([1, 2, 3], "<i2").tobytes())
            case _:
                path.write_bytes(b"word\n")
    return [folder / name for name in names.split(",")]


def cells(n=30, genes=400, kinds=("B", "T"), form=sparse.csr_matrix):
    counts = numbers(n, genes) * (numbers(n, genes, seed=1) < np.arange(n)[:, None] * 4)
    obs = pd.DataFrame(
        {
            "kind": pd.Categorical([None, *(kinds * n)[: n - 1]], categories=kinds),
            "depth": np.arange(n, dtype="f4"),
            "age": pd.array([None, *range(n - 1)], "Int32"),
        },
        index=pd.Index([f"cell{i}" for i in range(n)], dtype=object),
    )
    return anndata.AnnData(form(counts), obs, layers={"ints": form(counts.astype("i4"))})


FORMS = ["nc", "v2.zarr", "v3.zarr"]


def write_xarray(data, path):
    if path.suffix == ".nc":
        data.to_netcdf(path)
    else:
        data.to_zarr(path, zarr_format=2 if ".v2" in path.name else 3)
    return path


def spoilt_table(folder):
    """Twenty .pt files, of which 0, 5, 9 and 12 are bad in different ways."""
    for n in range(20):
        torch.save(torch.full((4,), float(n)), folder / f"{n}.pt")
    (folder / "0.pt").write_bytes((folder / "0.pt").read_bytes()[:-30])
    torch.save(torch.zeros(4, dtype=torch.int32), folder / "5.pt")
    torch.save(Bomb(str(folder / "ran")), folder / "9.pt")
    (folder / "12.pt").write_bytes(b"")
    return stoker.open(folder)
