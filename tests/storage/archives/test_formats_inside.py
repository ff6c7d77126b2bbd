"""Every format gives inside an archive what it gives in the folder that was packed."""

import gzip
import json
import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
import zarr
from safetensors.numpy import save_file

import stoker
from tests.archives import KINDS, pack, write_classes, write_coco
from tests.formats.helpers import cells, write_tar
from tests.media.files import write_sound, write_video, write_volume
from tests.support import check_loading, numbers, same

SOURCES = {
    "a.npy": {},
    "a.npz": {},
    "a.h5": {},
    "a.safetensors": {},
    "a.bin": {"dtype": "f4"},
    "a.zarr": {},
    "cells.zarr": {},
    "cells.h5ad": {},
    "a.csv": {},
    "a.jsonl.gz": {},
    "a.parquet": {},
    "a.feather": {},
    "years": {},
    "shard.tar": {},
    "tensors": {},
    "arrays": {},
    "arrays/*.npy": {"rows": "file"},
    "photos": {},
    "photos/*/?.png": {},
    "photos/**/*0.png": {},
    "photos/{dog,cat}": {},
    "photos/cat": {"format": "bytes"},
    "sounds": {},
    "clip.mp4": {},
    "scan.nii.gz": {},
}


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    top = tmp_path_factory.mktemp("packed")
    (folder := top / "data").mkdir()
    x = numbers(9, 4)
    frame = pd.DataFrame({"n": range(9), "text": [f"é{n}" for n in range(9)]})
    np.save(folder / "a.npy", x)
    np.savez(folder / "a.npz", x=x)
    with h5py.File(folder / "a.h5", "w") as file:
        file["plain"], file["text"] = x, list(frame["text"])
        file.create_dataset("gzip", data=x, chunks=(2, 2), compression="gzip")
        file.create_dataset("appended", data=x, chunks=(2, 4))
    save_file({"x": x}, folder / "a.safetensors")
    x.tofile(folder / "a.bin")
    group = zarr.open_group(folder / "a.zarr", mode="w")
    group.create_array("x", data=x, chunks=(2, 4))
    group.create_array("sharded", data=x, chunks=(2, 4), shards=(4, 4))
    cells(6, 5).write_zarr(folder / "cells.zarr")
    cells(6, 5).write_h5ad(folder / "cells.h5ad")
    frame.to_csv(folder / "a.csv", index=False)
    lines = "\n".join(map(json.dumps, frame.to_dict("records")))
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    frame.to_parquet(folder / "a.parquet")
    frame.to_feather(folder / "a.feather", compression="uncompressed")
    frame.assign(year=frame["n"] % 2).to_parquet(folder / "years", partition_cols=["year"])
    write_tar(folder / "shard.tar", [("1.cls", b"4"), ("2.cls", b"5")])
    for name in ("tensors", "arrays"):
        (folder / name).mkdir()
    for number in range(11):
        torch.save({"x": torch.tensor(x[0]) + number}, folder / "tensors" / f"{number}.pt")
        np.save(folder / "arrays" / f"{number}.npy", x + number)
    write_classes(folder / "photos")
    for seed, name in enumerate(["a.wav", "b.flac"]):
        write_sound(folder / "sounds" / name, 900, seed=seed)
    write_video(folder / "clip.mp4", 5)
    write_volume(folder / "scan.nii.gz", numbers(3, 4, 5))
    write_coco(folder / "coco")
    for kind in (*KINDS, "bzip2.zip", "lzma.zip"):
        pack(folder, top / kind)
    return top


def assert_same_rows(found, expected):
    assert found.fields == expected.fields
    assert [f.names for f in found.fields.values()] == [f.names for f in expected.fields.values()]
    order = np.random.default_rng(0).permutation(len(expected))
    same(found[order], expected[order])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", SOURCES)
def test_a_format_in_an_archive(packed, kind, name):
    table, expected = (stoker.open(packed / x / name, **SOURCES[name]) for x in (kind, "data"))
    assert_same_rows(table, expected)
    assert_same_rows(pickle.loads(pickle.dumps(table)), expected)


@pytest.mark.parametrize("kind", [*KINDS, "bzip2.zip", "lzma.zip"])
def test_each_way_of_reading(packed, kind, system):
    for name in ("a.npy", "a.h5", "tensors", "photos", "a.csv"):
        assert_same_rows(stoker.open(packed / kind / name), stoker.open(packed / "data" / name))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("where", ["url", "web"])
def test_an_archive_in_a_bucket_or_on_the_web(packed, kind, where, server):
    (server.folder / kind).write_bytes((packed / kind).read_bytes())
    top, options = f"{getattr(server, where)}/{kind}", server.options if where == "url" else None
    for name in ("a.npy", "a.h5", "a.zarr", "a.parquet", "a.csv", "photos", "photos/*/*0.png"):
        table = stoker.open(f"{top}/{name}", storage_options=options)
        assert_same_rows(table, stoker.open(packed / "data" / name))
    for name in ("tensors", "sounds"):
        table = stoker.open(f"{top}/{name}", storage_options=options)
        assert_same_rows(table, stoker.open(packed / "data" / name))
    coco = {"format": "coco", "ragged": ["image"]}
    root, local = f"{top}/coco/images", packed / "data/coco"
    table = stoker.open(f"{top}/coco/instances.json", root=root, storage_options=options, **coco)
    assert_same_rows(table, stoker.open(local / "instances.json", root=local / "images", **coco))


@pytest.mark.parametrize("kind", KINDS)
def test_shuffle_ranks_and_resume(packed, kind):
    check_loading(stoker.open(packed / kind / "photos"), lambda b: [b["image"].numpy().tobytes()])
    check_loading(stoker.open(packed / kind / "a.csv"), lambda batch: batch["text"])


@pytest.mark.parametrize("kind", KINDS)
def test_paths_under_a_root_in_an_archive_or_beside_it(packed, kind):
    names = ["cat/0.png", "./dog/5.png", "dog/../cat/10.png", str(packed / "data/photos/dog/0.png")]
    found, expected = (
        stoker.open({"x": names}).decode("x", root=packed / top / "photos")
        for top in (kind, "data")
    )
    assert_same_rows(found, expected)
    missing = stoker.open({"x": ["cat/0.png", "cat/1.png"]}).decode(
        "x", root=packed / kind / "photos"
    )
    with pytest.raises(stoker.DataError, match=r"1.png, row 1.*no such file"):
        missing[:]


@pytest.mark.parametrize("kind", KINDS)
def test_streams_and_readers(packed, kind):
    for name in ("a.csv", "a.jsonl.gz", "a.parquet", "shard.tar"):
        same(list(stoker.stream(packed / kind / name)), list(stoker.stream(packed / "data" / name)))
    rows = stoker.stream(packed / kind / "a.npy", reader=np.load)
    same(np.stack([row["data"] for row in rows]), numbers(9, 4))


def test_members_beyond_the_budget_and_files_beside_members(packed, tmp_path):
    (folder := tmp_path / "data").mkdir()
    np.save(folder / "large.npy", x := np.arange(3_000_000, dtype="u2").reshape(-1, 100))
    np.save(folder / "small.npy", x[:70])
    archive = pack(folder, tmp_path / "deflated.zip")
    stoker.configure(memory=10_000)
    table = stoker.open([archive / "large.npy", folder / "small.npy", archive / "small.npy"])
    rows = np.array([29_999, 30_139, 3, 30_001, 17_000])
    same(table["data"][rows], np.concatenate([x, x[:70], x[:70]])[rows])
