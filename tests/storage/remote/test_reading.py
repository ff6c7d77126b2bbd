"""Every format gives the same batches from a bucket as from a disk."""

import bz2
import json
import pickle
from pathlib import Path

import boto3
import datasets
import deltalake
import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
import zarr

import stoker
from stoker.cli.main import main
from tests import servers
from tests.formats.helpers import cells, write_tar
from tests.support import numbers, same, write_h5
from tests.vision_files import photo

SOURCES = {
    "a.npy": {},
    "columns.npy": {},
    "parts/*.npy": {},
    "parts/{0..2}.npy": {},
    "a.npz": {},
    "a.bin": {"dtype": "u2", "shape": 6},
    "a.safetensors": {"rows": 0},
    "é b%20#.h5": {},
    "groups.h5": {"group": "demo_*"},
    "a.h5ad": {},
    "a.zarr": {},
    "tensors": {},
    "photos": {},
    "**/*.png": {},
    "shards": {},
    "a.jsonl": {},
    "a.jsonl.bz2": {},
    "a.csv": {},
    "lake": {},
    "delta": {},
    "a.feather": {},
    "saved": {},
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("bucket"), numbers(90, 40, 30)
    for name in ("parts", "tensors", "photos/cat", "photos/dog", "shards"):
        (folder / name).mkdir(parents=True)
    np.save(folder / "a.npy", numbers(90, 130, 100)), np.save(folder / "columns.npy", x.T)
    np.savez_compressed(folder / "a.npz", x=x), x.astype("u2")[:, 0].tofile(folder / "a.bin")
    safetensors.numpy.save_file({"x": x}, folder / "a.safetensors")
    with h5py.File(
        write_h5(folder / "é b%20#.h5", {"x": x}, chunks=(1, 9, 30), compression="gzip"), "a"
    ) as file:
        file["y"], file["text"] = x, [f"row {n}" for n in range(90)]
    write_h5(folder / "groups.h5", {f"demo_{n}/x": x[n : 2 * n + 1] for n in range(20)})
    cells().write_h5ad(folder / "a.h5ad")
    group = zarr.open_group(folder / "a.zarr")
    group.create_array("x", data=x, chunks=(4, 40, 30))
    group.create_array("y", data=x, chunks=(4, 40, 30), shards=(32, 40, 30))
    members = []
    for n in range(60):
        torch.save({"x": torch.from_numpy(x[n].copy()), "n": n}, folder / f"tensors/{n}.pt")
        photo(9, 7, n).save(path := folder / f"photos/{['cat', 'dog'][n % 2]}/{n}.png")
        members += [(f"{n}.png", path.read_bytes()), (f"{n}.cls", b"%d" % n)]
    for n in range(3):
        np.save(folder / f"parts/{n}.npy", x[30 * n : 31 * n + 9])
        write_tar(folder / f"shards/{n}.tar", members[40 * n : 40 * n + 40])
    frame = pd.DataFrame({"n": range(90), "text": [f"é{n}" for n in range(90)], "k": [0, 1] * 45})
    (
        frame.to_json(folder / "a.jsonl", orient="records", lines=True),
        frame.to_csv(folder / "a.csv", index=False),
    )
    (folder / "a.jsonl.bz2").write_bytes(bz2.compress((folder / "a.jsonl").read_bytes()))
    frame.to_parquet(folder / "lake", partition_cols=["k"]), frame.to_feather(folder / "a.feather")
    for rows in (frame[:9], frame[9:]):
        deltalake.write_deltalake(folder / "delta", rows.reset_index(drop=True), mode="overwrite")
    deltalake.DeltaTable(folder / "delta").create_checkpoint()
    datasets.Dataset.from_pandas(frame).save_to_disk(folder / "saved", num_shards=2)
    with servers.Server(folder) as server:
        yield server


def batches(source, shuffle=True, **options):
    return list(stoker.DataLoader(source, 16, shuffle, seed=1, **options))


@pytest.mark.parametrize("disk", ["1GB", "0"])
@pytest.mark.parametrize("name", SOURCES)
def test_every_format(files, name, disk):
    stoker.configure(disk=disk, memory="1GB" if disk == "1GB" else "1MB")
    local = stoker.open(files.folder / name, **SOURCES[name])
    remote = stoker.open(f"{files.url}/{name}", storage_options=files.options, **SOURCES[name])
    for shuffle in (True, "block"):
        same(batches(remote, shuffle), batches(local, shuffle))
    inside = Path(local["_file"][-1]).relative_to(files.folder).as_posix()
    assert remote["_file"][-1] == f"{files.url}/{inside}"
    far, near = stoker.DataLoader(remote, seed=0), stoker.DataLoader(local, seed=0)
    assert far.state_dict().items() <= near.state_dict().items()  # which looks closer at files
    far.load_state_dict(near.state_dict()), near.load_state_dict(far.state_dict())
    same(pickle.loads(pickle.dumps(remote))[3], local[3])


def lines(path):
    with bz2.open(path) if path.endswith(".bz2") else open(path, "rb") as file:
        yield from map(json.loads, file)


@pytest.mark.parametrize("name", ["a.jsonl.bz2", "a.csv", "shards", "lake", "a.jsonl*"])
def test_streams(files, name):
    options = {"reader": lines} if "*" in name else {}
    local = stoker.stream(files.folder / name, **options)
    remote = stoker.stream(f"{files.url}/{name}", storage_options=files.options, **options)
    ranks = {"shard": "exact", "rank": 1, "world_size": 2}
    same(batches(remote.shuffle(9), None, **ranks), batches(local.shuffle(9), None, **ranks))


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_paths_in_a_table_are_decoded_on_workers(files, context):
    names = np.array([f"cat/{n}.png" for n in range(0, 60, 2)], object)
    table, root = stoker.open({"image": names}), f"{files.url}/photos"
    expected = batches(table.decode("image", root=files.folder / "photos"))
    remote = table.decode("image", root=root, storage_options=files.options).map(dict)
    same(batches(remote, num_workers=2, multiprocessing_context=context), expected)
    listed = stoker.open({"image": root + "/" + names}, storage_options=files.options)
    same(batches(listed.decode("image")), expected)
    listed = stoker.open(
        {"image": np.array([names[0], "cat/1.png"])}, storage_options=files.options
    )
    with pytest.raises(stoker.DataError, match="no such object"):
        listed.decode("image", root=root)[:]


def test_web_servers_other_schemes_and_mixed_lists(files):
    expected = stoker.open(files.folder / "parts")[:]
    for path in (files.folder / "parts").iterdir():
        fsspec.filesystem("memory").pipe(f"/parts/{path.name}", path.read_bytes())
    mixed = [f"{files.web}/parts/0.npy", files.folder / "parts/1.npy", "memory://parts/2.npy"]
    for source in (f"{files.web}/parts/{{0..2}}.npy", "memory://parts", "memory://parts/*", mixed):
        same(stoker.open(source)[:], expected)
    same(stoker.open(f"{files.web}/%C3%A9%20b%2520%23.h5")["y"][:], numbers(90, 40, 30))
    with pytest.raises(stoker.DataError, match="cannot be listed"):
        stoker.open(f"{files.web}/parts/")


def test_moto_with_each_way_of_giving_credentials(files, tmp_path, monkeypatch, capsys):
    with servers.moto() as endpoint:
        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
        client = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", **keys)
        client.create_bucket(Bucket="data")
        client.put_object(Bucket="data", Key="lake/", Body=b"")  # as a console makes a folder
        for path in files.folder.glob("lake/*/*"):
            client.upload_file(path, "data", path.relative_to(files.folder).as_posix())
        (config := tmp_path / "config").write_text(
            f"[profile mine]\nendpoint_url = {endpoint}\n"
            + "".join(f"{name} = {value}\n" for name, value in keys.items())
        )
        monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
        expected = stoker.open(files.folder / "lake")[:]
        for options in (
            servers.KEYS | {"client_kwargs": {"endpoint_url": endpoint}, "token": "dummy"},
            keys | {"aws_endpoint": endpoint, "client_options": {"timeout": "9s"}},
            {"profile": "mine"},
        ):
            same(stoker.open("s3://data/lake/*/*.parquet", storage_options=options)[:], expected)
        for name, value in (keys | {"aws_endpoint_url": endpoint}).items():
            monkeypatch.setenv(name.upper(), value)
        assert main(["info", "s3://data/lake"]) == 0 and "90 rows" in capsys.readouterr().out
        with pytest.raises(stoker.DataError, match="s3://other/lake: no such object or bucket"):
            stoker.open("s3://other/lake")


def test_the_nodes_of_a_chunk_tree_are_fetched_together(server):
    stoker.configure(disk="2MB")
    write_h5(server.folder / "a.h5", {"x": numbers(3000, 1000)}, chunks=(1, 1000))
    table = stoker.open(f"{server.url}/a.h5", storage_options=server.options)
    server.delay, waiting = 0.2, []
    server.fault = lambda _: waiting.append(sum(not r.sent for r in server.requests))
    same(table["x"][7], numbers(3000, 1000)[7])
    assert max(waiting) > 30


def test_hdf5_that_points_to_other_files_is_refused(server):
    write_h5(server.folder / "b.h5", {"x": numbers(3)})
    with h5py.File(write_h5(server.folder / "a.h5", {"x": numbers(3, seed=1)}), "a") as file:
        file["link"] = h5py.ExternalLink("b.h5", "x")
        layout = h5py.VirtualLayout((3,), "f4")
        layout[:] = h5py.VirtualSource("b.h5", "x", (3,))
        file.create_virtual_dataset("virtual", layout)
    for name in ("link", "virtual"):
        with pytest.raises(stoker.DataError, match="other files"):
            stoker.open(f"{server.url}/a.h5", name, storage_options=server.options)
