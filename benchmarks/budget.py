"""Peak memory over a shuffled epoch of each format, with data of ten times the budget."""

import gzip
import io
import json
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

import stoker
from benchmarks.timing import watched

BUDGET, WIDTH, BATCH, PER_FILE = 100 * 10**6, 10_000, 64, 500
LONGEST = 45  # seconds of an epoch


def write_shards(write, folder, count):
    """Rows of letters, which compress a little. All shards are links to the first."""
    write(folder / "0", np.random.default_rng(0).integers(97, 101, (PER_FILE, WIDTH), np.uint8))
    for path in list(folder.iterdir()):
        for number in range(1, count):
            (folder / f"{number}{path.name[1:]}").hardlink_to(path)


def texts(block):
    return [f"{n}{row.tobytes().decode()}" for n, row in enumerate(block)]


def npy(path, block):
    np.save(f"{path}.npy", block)


def npz(path, block):
    np.savez_compressed(f"{path}.npz", x=block)


def hdf5(path, block):
    with h5py.File(f"{path}.h5", "w") as file:
        file.create_dataset("x", data=block, chunks=(50, WIDTH), compression="lzf")


def hdf5_text(path, block):
    with h5py.File(f"{path}.h5", "w") as file:
        file["x"] = texts(block)


def parquet_text(path, block):
    pq.write_table(pa.table({"x": texts(block)}), f"{path}.parquet", row_group_size=100)


def parquet_lists(path, block):
    lists = [row[n % 9 :] for n, row in enumerate(block)]
    pq.write_table(pa.table({"x": lists}), f"{path}.parquet", row_group_size=100)


def lines(block):
    return "".join(json.dumps({"x": text}) + "\n" for text in texts(block)).encode()


def jsonl(path, block):
    Path(f"{path}.jsonl").write_bytes(lines(block))


def jsonl_gzip(path, block):
    Path(f"{path}.jsonl.gz").write_bytes(gzip.compress(lines(block), 1))


def csv(path, block):
    Path(f"{path}.csv").write_text("x,y\n" + "".join(f"{text},1\n" for text in texts(block)))


def tar(path, block):
    with tarfile.open(f"{path}.tar", "w") as archive:
        for number, row in enumerate(block):
            (member := tarfile.TarInfo(f"{number}.bin")).size = WIDTH
            archive.addfile(member, io.BytesIO(row.tobytes()))


def pt_files(path, block):
    for number, row in enumerate(block):
        torch.save({"x": torch.tensor(row)}, f"{path}-{number}.pt")


def png_files(path, block):
    for number, row in enumerate(block):
        Image.fromarray(row.reshape(100, 100)).save(f"{path}-{number}.png", compress_level=0)


WRITERS = [npy, npz, hdf5, hdf5_text, parquet_text, parquet_lists, jsonl, jsonl_gzip, csv, tar]
WRITERS += [pt_files, png_files]


def epoch(pattern):
    table = stoker.open(pattern)
    rows = {"collate_fn": len} if any(field.ragged for field in table.fields.values()) else {}
    deadline = time.perf_counter() + LONGEST
    for _ in stoker.DataLoader(table, BATCH, True, seed=0, **rows):
        if time.perf_counter() > deadline:
            break


def peak(folder):
    """Megabytes and seconds. An epoch over one shard has loaded the libraries and kernels."""
    stoker.configure(memory=BUDGET, cache_dir=folder / "cache")
    epoch(folder / "data/0[.-]*")
    with watched() as growth:
        start = time.perf_counter()
        epoch(folder / "data/*")
        return growth(), time.perf_counter() - start


def table(root, words=("",)):
    allowed = (1.5 * BUDGET + 2 * BATCH * WIDTH) / 1e6
    print(f"| 1 GB, budget 100 MB | Peak MB, of {allowed:.0f} allowed | Seconds |\n|---|--:|--:|")
    for write in (each for each in WRITERS if any(word in each.__name__ for word in words)):
        with tempfile.TemporaryDirectory(dir=root) as folder:
            (data := Path(folder) / "data").mkdir()
            write_shards(write, data, 10 * BUDGET // (WIDTH * PER_FILE))
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                megabytes, seconds = fresh.submit(peak, Path(folder)).result()
        print(
            f"| {write.__name__.replace('_', ', ')} | {megabytes:.0f} | {seconds:.0f} |", flush=True
        )
