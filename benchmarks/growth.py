"""Time and memory at one and ten times the size, for jobs of very many shards, documents or files.

It runs as `python -m benchmarks.scale DATA growth`. JOBS=pack,audio picks some. It needs Linux.
"""

import io
import os
import re
import shutil
import tarfile
import tempfile
import wave
import zipfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from PIL import Image

import stoker
from benchmarks import listed_bucket
from benchmarks.report import figure
from benchmarks.timing import private

BATCHES = 100
DOCUMENTS_PER_FILE = 10**7


def shard(rows):
    np.save(out := io.BytesIO(), np.arange(rows, dtype="i4").repeat(1024).reshape(rows, 1024))
    return out.getvalue()


def tar_shard():
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        for number in range(8):
            (member := tarfile.TarInfo(f"{number}.bin")).size = 4096
            archive.addfile(member, io.BytesIO(bytes([number]) * 4096))
    return out.getvalue()


@contextmanager
def in_bucket(name, data, pattern, disk, count, folder):
    with listed_bucket.serving([name.format(n) for n in range(count)], data) as options:

        def load():
            stoker.configure(disk=disk)
            table = stoker.open(f"s3://data/{pattern}", storage_options=options)
            return stoker.DataLoader(table, 32, shuffle=True, seed=0)

        yield load


@contextmanager
def corpus(job, count, folder):
    """Documents of 40 tokens on average. Further files are links to the first."""
    size = min(count, DOCUMENTS_PER_FILE)
    lengths = np.random.default_rng(0).lognormal(3.3, 0.9, size).clip(1, 1024).astype(np.int32)
    offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
    table = pa.table({"ids": pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], np.uint8))})
    with pa.ipc.new_file(folder / "0.arrow", table.schema) as writer:
        writer.write_table(table)
    del table, lengths, offsets
    for number in range(1, count // size):
        os.link(folder / "0.arrow", folder / f"{number}.arrow")
    yield partial(job, folder / "*.arrow")


def packed(pattern, split=False):
    table = stoker.open(pattern, ragged="ids").pack("ids", 1024, split=split)
    return stoker.DataLoader(table, 8, shuffle=True, seed=0)


def by_length(pattern):
    table = stoker.open(pattern, ragged="ids").pad("ids")
    return stoker.DataLoader(table, 32, shuffle=True, seed=0, by_length="ids")


@contextmanager
def archive(count, folder):
    Image.new("RGB", (32, 32), "red").save(image := io.BytesIO(), "JPEG")
    with zipfile.ZipFile(folder / "a.zip", "w") as file:
        for number in range(count):
            file.writestr(f"class-{number % 100}/{number}.jpg", image.getvalue())
    yield lambda: stoker.DataLoader(stoker.open(folder / "a.zip"), 64, shuffle=True, seed=0)


@contextmanager
def sounds(count, folder):
    for number in range(count):
        (home := folder / f"speaker-{number % 100}").mkdir(exist_ok=True)
        with wave.open(str(home / f"{number}.wav"), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(bytes(2 * (800 + number % 800)))

    def load():
        table = stoker.open(folder, mono=True).pad("audio")
        return stoker.DataLoader(table, 32, shuffle=True, seed=0, by_length="audio")

    yield load


# What makes a job's data and gives its loader, and the smaller size.
JOBS = {
    "shards beyond the cap": (partial(in_bucket, "{}.npy", shard(1100), "*.npy", "2GB"), 5000),
    "mirrored shards": (partial(in_bucket, "{}/a.npy", shard(8), "*/a.npy", "9GB"), 5000),
    "tar shards": (partial(in_bucket, "{}.tar", tar_shard(), "*.tar", "9GB"), 5000),
    "pack": (partial(corpus, packed), 10**7),
    "pack with split": (partial(corpus, partial(packed, split=True)), 10**7),
    "by_length": (partial(corpus, by_length), 10**7),
    "zip": (archive, 10**5),
    "audio": (sounds, 20_000),
}


def resident(name):
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def cpu_seconds():
    """Those of this process and its downloader."""
    processes = [psutil.Process(), *psutil.Process().children()]
    return sum(sum(each.cpu_times()[:2]) for each in processes)


def run(load):
    """CPU seconds and peak MB to the first batch, private MB then, and CPU ms for a batch."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    began, before, private_before = cpu_seconds(), resident("VmRSS"), private()
    next(batches := iter(load()))
    first = cpu_seconds()
    found = [first - began, (resident("VmHWM") - before) / 1e6, private() - private_before]
    assert len(list(islice(batches, BATCHES))) == BATCHES
    return [*found, 1000 * (cpu_seconds() - first) / BATCHES]


def one_size(root, name, times):
    """A small job loads the code. The job then runs twice, each time in a fork of this process."""
    make, size = JOBS[name]
    with tempfile.TemporaryDirectory(dir=root) as folder:
        stoker.configure(cache_dir=Path(folder) / "cache")
        with make(max(size // 50, 500), Path(tempfile.mkdtemp(dir=folder))) as load:
            next(iter(load()))
        shutil.rmtree(Path(folder) / "cache", ignore_errors=True)
        with make(size * times, Path(tempfile.mkdtemp(dir=folder))) as load:
            return [*in_fork(load), in_fork(load)[0]]


def in_fork(load):
    receiver, sender = get_context("fork").Pipe(False)
    process = get_context("fork").Process(target=lambda: sender.send(run(load)))
    process.start()
    sender.close()
    found = receiver.recv()
    process.join()
    return found


def table(root, names):
    columns = ["First batch, s", "Peak MB", "Private MB", "ms a batch", "Next run, s"]
    print("| Job | 1x |", " | ".join(f"{name}: 1x | 10x" for name in columns), "|")
    print("|---|" + "--:|" * (2 * len(columns) + 1))
    for name in [name for name in JOBS if not names or name in names]:
        found = []
        for times in (1, 10):
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                found.append(fresh.submit(one_size, root, name, times).result())
        cells = [f"{JOBS[name][1]:,}", *map(figure, np.transpose(found).ravel())]
        print("|", " | ".join([name, *cells]), "|", flush=True)
