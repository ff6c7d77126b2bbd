"""What the machine can do: bare loops on all cores, with no loader, no checks and one buffer each.

Each is the quickest loop that we know, which is often one of Stoker's own kernels.
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import imagecodecs
import numpy as np
import torch

from benchmarks.images import cifar_dataset
from stoker import kernels
from stoker.arrays import address, ints
from stoker.media.image.canvas import Canvas
from stoker.media.image.draws import Draws
from stoker.media.image.operations.containers import InTurn
from stoker.media.image.operations.registry import operation_for
from stoker.media.image.pixels import Form, Pixels
from stoker.runtime import libraries, machine
from stoker.storage.paths import Paths


def on_all_cores(count, size, make_reader, epochs=5):
    """Each thread makes a reader, and calls it with its share of the shuffled batches."""
    readers = [make_reader() for _ in range(machine.cpus())]

    def work(read, batches):
        for rows in batches:
            read(rows)

    def epoch():
        batches = np.random.permutation(count)[: count - count % size].reshape(-1, size)
        start = time.perf_counter()
        with ThreadPoolExecutor(len(readers)) as pool:
            list(pool.map(work, readers, np.array_split(batches, len(readers))))
        return batches.size / (time.perf_counter() - start)

    epoch()
    return {"rate": statistics.median(epoch() for _ in range(epochs))}


def places(array):
    """The address of each row."""
    return address(array) + np.arange(len(array)) * array.strides[0]


def copying(array, size):
    sources, width = places(array), array.strides[0]

    def make_reader():
        out = np.empty((size, width), np.uint8)
        sizes, targets = np.full(size, width), places(out)
        return lambda rows, out=out: kernels.io.copy.copy_ranges(sources[rows], sizes, targets)

    def make_streaming_reader():
        out, one = np.empty((size, width), np.uint8), ints([1])
        rest = (one[None], np.zeros(size, np.int64), ints([width]), places(out), one, 1)
        return lambda rows, out=out: kernels.io.copy.gather(sources[rows], *rest)

    found = [on_all_cores(len(array), size, make) for make in (make_reader, make_streaming_reader)]
    return max(found, key=lambda rates: rates["rate"])


def fragments(folder):
    return copying(np.load(folder / "images.npy"), 256)


def embeddings(folder):
    with h5py.File(folder / "embeddings.h5") as file:
        return copying(file["embeddings"][:], 32)


def tensors(folder):
    """Open, one read at a known offset, close."""
    paths = Paths(sorted(folder.glob("*.pt")))
    first = torch.load(paths[0]).numpy()
    offsets = np.full(64, Path(paths[0]).read_bytes().index(first.tobytes()))

    def make_reader():
        out = np.empty((64, first.nbytes), np.uint8)
        files = (libraries.libc(), paths.text, paths.starts)
        ranges = (offsets, np.full(64, first.nbytes), places(out))
        return lambda rows, out=out: kernels.io.files.read(*files, rows, *ranges)

    return on_all_cores(len(paths), 64, make_reader)


def cifar(folder):
    """With the crops and flips drawn beforehand."""
    planes = np.ascontiguousarray(cifar_dataset(folder).data.transpose(0, 3, 1, 2))
    parts = [operation_for(each) for each in cifar_dataset(folder).transform.transforms]
    operation = InTurn(tuple(parts))
    form = Form("pil", planes.dtype, 3)
    keys = np.random.default_rng().integers(1 << 63, size=256, dtype=np.uint64)

    def make_reader():
        batch, out = np.empty_like(planes[:256]), np.empty((256, 3, 32, 32), np.float32)
        offsets = np.arange(256) * out[0].nbytes
        operation.run(canvas := Canvas(Pixels(batch, form)), Draws.from_keys(keys))

        def read(rows):
            np.take(planes, rows, 0, batch, "wrap")
            canvas.render_to(address(out) + offsets)

        return read

    return on_all_cores(len(planes), 256, make_reader)


def photos(folder):
    """Decoding alone."""
    files = [path.read_bytes() for path in folder.glob("*/*.jpg")]

    def read(rows):
        for row in rows:
            imagecodecs.jpeg8_decode(files[row])

    return on_all_cores(len(files), 64, lambda: read, epochs=1)
