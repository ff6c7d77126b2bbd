"""What several test files of this folder need."""

import numpy as np
import pandas as pd
import safetensors.numpy
import torch

import stoker
from tests.support import ids, numbers, write_h5

TOKEN = {"headers": {"Authorization": "Bearer hidden-token", "X-Api-Key": "hidden-key"}}


def levels(source, field="url", **options):
    loader = stoker.DataLoader(source, 1, **options)
    return [int(batch[field].flatten()[0]) for batch in loader]


def tokens(server):
    return {request.headers["Authorization"] for request in server.requests}


def listed(folder, *urls):
    (path := folder / f"{len(list(folder.iterdir()))}.csv").write_text(
        "url,n\n" + "".join(f"{url},1\n" for url in urls)
    )
    return path


X = numbers(3000, 500)
WRITERS = {
    "npy": lambda path, x: np.save(path, x),
    "npz": lambda path, x: np.savez(path, data=x),
    "h5": lambda path, x: write_h5(path, {"data": x}, chunks=(2,)),
    "safetensors": lambda path, x: safetensors.numpy.save_file({"data": x}, path),
    "csv": lambda path, x: pd.DataFrame({"data": x}).to_csv(path, index=False),
    "jsonl": lambda path, x: pd.DataFrame({"data": x}).to_json(path, orient="records", lines=True),
    "parquet": lambda path, x: pd.DataFrame({"data": x}).to_parquet(path),
    "feather": lambda path, x: pd.DataFrame({"data": x}).to_feather(path),
    "pt": lambda path, x: torch.save({"data": torch.from_numpy(x)}, path),
}


def write(path, value, count=4):
    WRITERS[path.suffix[1:]](path, np.full(count, value))
    return path


def values(source, field="data"):
    return np.ravel(ids(stoker.DataLoader(source, 4), field)).tolist()


def opened(server, name="a.npy", **options):
    """Opens an object. "a.npy" holds `X`."""
    if not (server.folder / "a.npy").exists():
        np.save(server.folder / "a.npy", X)
    return stoker.open(f"{server.url}/{name}", storage_options=server.options | options)
