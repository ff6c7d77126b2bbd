"""python -m benchmarks.scale DATA: size against a small budget, 200 epochs, the GIL, and mixing."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from itertools import islice, takewhile
from pathlib import Path

import numpy as np
import psutil

import stoker
from benchmarks import images, sentences
from benchmarks.fragments import evicted
from benchmarks.timing import rate
from benchmarks.workloads import ensure

ROOT = Path(sys.argv[1]).resolve()
BUDGET = "500MB"


def private():
    """Megabytes, without mapped files, which the system can take back."""
    info = psutil.Process().memory_info()
    return (info.rss - info.shared) / 1e6


@contextmanager
def watched():
    peak, done = [private()], threading.Event()

    def watch():
        while not done.wait(0.05):
            peak.append(private())

    (thread := threading.Thread(target=watch)).start()
    yield lambda: max(peak) - peak[0]
    done.set(), thread.join()


def copies(sources, count, folder):
    """Real copies, so that the disk and not the page cache has to supply them."""
    paths = [
        shutil.copy(path, folder / f"{n}-{path.name}") for n in range(count) for path in sources
    ]
    for path in paths:
        os.close(evicted(path))
    return paths


def words(rows):
    vocab = sentences.vocab_of(ROOT / "sentences")
    return rows.lookup("words", vocab, unknown=1).pad("words", 64)


def photos(paths):
    return stoker.open(paths).transform("image", images.photo_dataset(ROOT / "photos").transform)


# Workload, its files, the loader for copies of them, and how many batches are timed.
CASES = {
    "contiguous HDF5": ("fragments", "contiguous.h5", lambda p: (stoker.open(p), 256, True), 300),
    "gzip_row": ("fragments", "gzip_row.h5", lambda p: (stoker.open(p), 256, True), 300),
    "lzf_64, block shuffle": (
        "fragments",
        "lzf_64.h5",
        lambda p: (stoker.open(p), 256, "block"),
        900,
    ),
    "lzf_64": ("fragments", "lzf_64.h5", lambda p: (stoker.open(p), 256, True), 450),
    "embeddings": (
        "embeddings",
        "*.h5",
        lambda p: (stoker.open(p).batch_axis("embeddings", 1), 4, True),
        200,
    ),
    "tensors": ("tensors", "00[0-4]*.pt", lambda p: (stoker.open(p), 64, True), 60),
    "photos": ("photos", "*/00*.jpg", lambda p: (photos(p), 64, True), 15),
    "sentences": ("sentences", "*.jsonl", lambda p: (words(stoker.open(p)), 128, True), 600),
    "sentences, stream": ("sentences", "*.gz", lambda p: (words(stoker.stream(p)), 128), 2000),
}


def sizes():
    print(f"| Cold, budget {BUDGET} | Opening, s: 1x | 10x | µs a row: 1x | 10x | MB: 1x | 10x |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, (workload, pattern, make, batches) in CASES.items():
        found = []
        for count in (1, 10):
            with tempfile.TemporaryDirectory(dir=ROOT) as folder:
                stoker.configure(memory=BUDGET, cache_dir=folder)
                paths = copies(sorted(ensure(ROOT, workload, 1).glob(pattern)), count, Path(folder))
                with watched() as growth:
                    start = time.perf_counter()
                    loader = stoker.DataLoader(*make(paths), seed=0)
                    opening = time.perf_counter() - start
                    rows = rate(islice(loader, batches), axis=int(name == "embeddings"))
                    found.append([f"{opening:.2f}", f"{1e6 / rows:.3g}", f"{growth():.0f}"])
                del loader
        print("|", " | ".join([name, *np.transpose(found).ravel()]), "|", flush=True)


def many_epochs():
    loader, levels = stoker.DataLoader(stoker.open(ROOT / "fragments/lzf_64.h5"), 256, True), {}
    for epoch in range(1, 201):
        rate(loader)
        levels |= {epoch: round(private())} if epoch in (5, 50, 100, 200) else {}
    print("MB after so many epochs:", levels)


def gil():
    """The share of the CPU time that holds the GIL, from py-spy's samples of this process."""
    loaders = {
        "fragments": lambda: stoker.DataLoader(
            stoker.open(ROOT / "fragments/contiguous.h5"), 256, True
        ),
        "cifar": lambda: stoker.DataLoader(images.cifar_dataset(ROOT / "cifar"), 256, True),
        "tensors": lambda: stoker.DataLoader(stoker.open(ROOT / "tensors"), 64, True),
        "photos": lambda: stoker.DataLoader(images.photo_dataset(ROOT / "photos"), 64, True),
        "sentences": lambda: stoker.DataLoader(words(stoker.stream(ROOT / "sentences/*.gz")), 128),
    }
    for name, make in loaders.items():
        rate(loader := make())
        with tempfile.NamedTemporaryFile("r") as samples:
            spy = [
                Path(sys.executable).with_name("py-spy"),
                "record",
                "--gil",
                "--nonblocking",
                "-f",
                "raw",
            ]
            spy += ["-r", "200", "-d", "3", "-o", samples.name, "-p", str(os.getpid())]
            process = subprocess.Popen(spy, stdout=subprocess.DEVNULL)
            start, cpu = time.perf_counter(), time.process_time()
            while process.poll() is None:
                for _ in takewhile(lambda _, spy=process: spy.poll() is None, loader):
                    pass
            cores = (time.process_time() - cpu) / (time.perf_counter() - start)
            held = sum(int(line.split()[-1]) for line in samples) / (200 * 3)
        print(
            f"{name}: the GIL is held {held:.0%} of the time, and {held / cores:.0%} of the "
            "CPU time"
        )


def mixing():
    """Sorted by class: 100 classes of 1,000 rows, in chunks of 100."""

    class Chunked:
        shape, dtype, chunks = (100_000,), np.dtype(int), (100,)
        __getitem__ = (np.arange(100_000) // 1000).__getitem__

    for shuffle in (True, "block", False):
        loader = stoker.DataLoader(
            stoker.open({"y": Chunked()}), 256, shuffle, seed=0, drop_last=True
        )
        print(
            shuffle,
            f"{np.mean([len(batch['y'].unique()) for batch in loader]):.1f} classes a batch",
        )


for part in sys.argv[2:] or ["many_epochs", "mixing", "gil", "sizes"]:
    globals()[part]()
