"""fuzz.py FOLDER ROUNDS SEED: damaged files must read, or raise DataError, within caps.

Run as a script, so that Numba checks bounds and a crash shows as one.
"""

import os
import sys
import tempfile

from stoker.storage import cache_folder

os.environ["NUMBA_BOUNDSCHECK"] = "1"
os.environ.setdefault("NUMBA_CACHE_DIR", os.path.join(tempfile.gettempdir(), "stoker-fuzz-kernels"))

import bz2
import faulthandler
import gzip
import io
import logging
import random
import resource
import tarfile
import warnings
from pathlib import Path

import h5py
import numpy as np
import psutil
import torch

import stoker

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.media import files

X = np.arange(48, dtype="f4").reshape(12, 4)
LINES = b"".join(b'{"a": %d, "w": ["x", "y\\n"], "f": 0.5}\n' % n for n in range(12))


def written(save):
    save(buffer := io.BytesIO())
    return buffer.getvalue()


def tar(buffer):
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name in ("a.x", "é" * 60 + ".x"):
            (info := tarfile.TarInfo(name)).size = 3
            archive.addfile(info, io.BytesIO(b"abc"))


def hdf5(buffer):
    with h5py.File(buffer, "w") as file:
        file.create_dataset("x", data=X, chunks=(2, 4), compression="gzip", shuffle=True)


SEEDS = {
    "pt": written(lambda buffer: torch.save({"x": torch.from_numpy(X), "y": 3}, buffer)),
    "npy": written(lambda buffer: np.save(buffer, X)),
    "npz": written(lambda buffer: np.savez(buffer, x=X)),
    "c.npz": written(lambda buffer: np.savez_compressed(buffer, x=X)),
    "tar": written(tar)[:4608],
    "h5": written(hdf5),
    "jsonl": LINES,
    "json": b"[" + LINES.strip().replace(b"\n{", b",\n{") + b"]",
    "jsonl.gz": gzip.compress(LINES, mtime=0),
    "jsonl.bz2": bz2.compress(LINES),
    "csv": b'a;b;c\r\n1;"x""\n";2,5\r\n' + b"2;y;3\r\n" * 9,
}


MEDIA = {
    "wav": lambda path: files.write_sound(path, 40),
    "flac": lambda path: files.write_sound(path, 400),
    "ogg": lambda path: files.write_sound(path, 400),
    "mp3": lambda path: files.encode_sound(path, "libmp3lame", 2000, 8000, write_xing="0"),
    "m4a": lambda path: files.encode_sound(path, "aac", 2000, 8000),
    "mp4": lambda path: files.write_video(path, 4, (16, 16)),
    "mkv": lambda path: files.write_video(path, 4, (16, 16)),
    "nii": lambda path: files.write_volume(path, X.reshape(3, 4, 4)),
    "nii.gz": lambda path: files.write_volume(path, X.reshape(3, 4, 4)),
}


def damaged(data, rng, start=0):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(min(start, len(data)), len(data) + 1)
        new = rng.choice([rng.randbytes(1), rng.randbytes(4), b"\xff" * 4, b"\0\0", b"9" * 6, b'"'])
        data[at : at + len(new) * (rng.random() < 0.9)] = new
    return data[: rng.randrange(len(data))] if rng.random() < 0.1 else data


def attempts(kind, good, bad):
    yield lambda: stoker.open(bad)[:]
    if kind in ("pt", "npy", "npz"):  # against a learnt layout
        yield lambda: stoker.open([good, bad], rows="file")[:]
    elif kind in MEDIA:
        field = next(iter(stoker.open(good).fields))
        yield lambda: stoker.open([good, bad]).clip(field, 1).crop(field, 2)[:]
    elif kind != "h5" and "npz" not in kind:
        yield lambda: list(stoker.stream(bad))


def main(folder, rounds, seed):
    stoker.configure(cache_dir=folder / "cache", memory="256MB")
    warnings.simplefilter("ignore")
    logging.disable()
    cap = psutil.Process().memory_info().vms + (6 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    rng, refused = random.Random(seed), 0
    seeds = SEEDS | {
        kind: write(folder / f"seed.{kind}").read_bytes() for kind, write in MEDIA.items()
    }
    for number in range(rounds):
        faulthandler.dump_traceback_later(120 if number == 0 else 20, exit=True)
        for kind, data in seeds.items():
            (good := folder / f"good.{kind}").write_bytes(data)
            # Only the chunk index and the chunks: the rest of an HDF5 file is not ours to parse.
            start = data.rindex(b"TREE") if kind == "h5" else 0
            (bad := folder / f"bad.{kind}").write_bytes(damaged(data, rng, start))
            for attempt in attempts(kind, good, bad):
                try:
                    attempt()
                except stoker.DataError as error:
                    assert error.path, error
                    refused += 1
        table = stoker.open({"x": X, "runs": [[n] * n for n in range(12)]})
        table.cache(disk=True)[0]
        entry = next(each for each in cache_folder.entries() if "frames" not in each.about)
        victim = rng.choice([p for p in entry.path.iterdir() if p.stat().st_size])
        victim.write_bytes(damaged(victim.read_bytes(), rng))
        found = table.cache(disk=True)[:]
        assert (found["x"] == X).all() and found["runs"][11].tolist() == [11] * 11
    print(refused, "refused")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
