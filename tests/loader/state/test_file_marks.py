"""A state is refused once any file has changed, and loads after they have only been moved."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import zarr
from PIL import Image

import stoker
from stoker.loader.state import file_marks
from tests.servers import Server


def write(path, first, count=10):
    rows = np.arange(first, first + count)
    if path.suffix == ".jsonl":
        path.write_text("".join(f'{{"i": {n}}}\n' for n in rows))
    elif path.suffix == ".parquet":
        pq.write_table(pa.table({"i": rows}), path)
    elif path.suffix == ".npy":
        np.save(path, rows)
    elif path.suffix == ".pt":
        torch.save({"i": torch.tensor(first), "more": torch.zeros(3)}, path)
    else:
        Image.fromarray(np.full((2, 2, 3), first % 256, np.uint8)).save(path)


def mixed(paths):
    return stoker.mix([stoker.stream(paths[:1]), stoker.stream(paths)], [1, 1])


def chained(paths):
    return stoker.concat([stoker.open(paths[:1]), stoker.open(paths)]).subset(slice(3))


KINDS = [
    (".jsonl", stoker.stream),
    (".parquet", stoker.stream),
    (".jsonl", mixed),
    (".jsonl", stoker.open),
    (".parquet", stoker.open),
    (".npy", stoker.open),
    (".npy", chained),
    (".pt", lambda paths: stoker.open(paths, rows=None)),
    (".bmp", stoker.open),
]


def files(folder, suffix, count=5):
    folder.mkdir()
    paths = [folder / f"{number}{suffix}" for number in range(count)]
    for number, path in enumerate(paths):
        write(path, 100 + 10 * number)
    return paths


def saved(dataset):
    next(batches := iter(loader := stoker.DataLoader(dataset, 2)))
    return loader.state_dict(), str(list(batches))


@pytest.mark.parametrize(("suffix", "opener"), KINDS)
def test_changes_in_the_middle_are_noticed(tmp_path, suffix, opener):
    paths = files(tmp_path / "a", suffix)
    state, rest = saved(opener(paths))

    def resumed(paths, state=state):
        (loader := stoker.DataLoader(opener(paths), 2)).load_state_dict(state)
        return str(list(loader))

    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    assert resumed(sorted((tmp_path / "b").iterdir())) == rest
    assert resumed(paths, {key: x for key, x in state.items() if "files" not in key}) == rest
    write(other := tmp_path / "a" / f"other{suffix}", 900)
    paths.append(other)
    for order in ([0, 2, 1, 3, 4], [0, 1, 3, 4], [0, 1, 5, 2, 3, 4], [0, 1, 5, 3, 4]):
        with pytest.raises(ValueError, match="other data"):
            resumed([paths[number] for number in order])
    write(paths[2], 700)
    with pytest.raises(ValueError, match="files: saved"):
        resumed(paths[:5])


def test_files_beyond_those_that_are_read_are_known_by_name_and_size(tmp_path, monkeypatch):
    for name in ("_ANYWHERE", "_LOCAL"):
        monkeypatch.setattr(file_marks, name, file_marks._Effort(1, 1000))
    paths = files(tmp_path / "a", ".jsonl")
    state, _ = saved(stoker.stream(paths))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    stoker.DataLoader(stoker.stream(tmp_path / "b"), 2).load_state_dict(state)
    write(tmp_path / "b/2.jsonl", 120, 9)
    for changed in (tmp_path / "b", [paths[number] for number in (0, 2, 1, 3, 4)]):
        with pytest.raises(ValueError, match="files: saved"):
            stoker.DataLoader(stoker.stream(changed), 2).load_state_dict(state)


@pytest.mark.parametrize("row", [0, 5000, 9999])
def test_a_large_file_is_sampled_in_three_places(tmp_path, monkeypatch, row):
    monkeypatch.setattr(file_marks, "_FILE_BYTES", 3000)
    paths, rows = [tmp_path / f"{number}.npy" for number in range(3)], np.zeros(10_000)
    for path in paths:
        np.save(path, rows)
    state = stoker.DataLoader(stoker.open(paths)).state_dict()
    rows[row] = 1
    np.save(paths[1], rows)
    with pytest.raises(ValueError, match="files: saved"):
        stoker.DataLoader(stoker.open(paths)).load_state_dict(state)


def test_one_value_among_hundreds_of_files(tmp_path):
    paths = files(tmp_path / "a", ".npy", 600)
    state = stoker.DataLoader(stoker.open(paths)).state_dict()
    write(paths[301], 0)
    with pytest.raises(ValueError, match="files: saved"):
        stoker.DataLoader(stoker.open(paths)).load_state_dict(state)


def test_a_store_is_known_by_its_chunks(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=np.arange(1, 13), chunks=(4,))
    state, rest = saved(stoker.open(tmp_path / "a.zarr"))
    shutil.copytree(tmp_path / "a.zarr", copy := tmp_path / "b.zarr")
    (loader := stoker.DataLoader(stoker.open(copy), 2)).load_state_dict(state)
    assert str(list(loader)) == rest
    zarr.open_array(copy)[5] = 0
    with pytest.raises(ValueError, match="files: saved"):
        stoker.DataLoader(stoker.open(copy), 2).load_state_dict(state)


@pytest.mark.parametrize("opener", [stoker.open, stoker.stream])
def test_a_state_moves_between_a_disk_and_a_server(tmp_path, opener):
    paths = files(tmp_path / "a", ".jsonl")
    with Server(tmp_path) as server:
        urls = [f"{server.web}/a/{path.name}" for path in paths]
        for before, after in ((paths, urls), (urls, paths)):
            state, rest = saved(opener(before))
            (loader := stoker.DataLoader(opener(after), 2)).load_state_dict(state)
            assert str(list(loader)) == rest
        write(paths[2], 700)
        with pytest.raises(ValueError, match="files: saved"):
            stoker.DataLoader(opener(urls), 2).load_state_dict(state)
