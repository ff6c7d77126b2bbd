"""Which archives are folders, what is taken from them, and the labels that they give."""

from pathlib import Path

import numpy as np
import pytest
import torch
import zarr

import stoker
from tests.archives import KINDS, pack, write_classes, write_zip
from tests.formats.helpers import write_tar
from tests.support import numbers, same
from tests.vision_files import put


def labels(table):
    return [table.fields["label"].names[code] for code in table["label"][:]]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("prefix", ["", "photos/", "download/v1/"])
def test_the_folder_that_wraps_an_archives_content_is_no_class(tmp_path, kind, prefix):
    (write_classes(folder := tmp_path / "data") / "bee").mkdir()
    path = pack(folder, tmp_path / kind, prefix)
    for table in (stoker.open(f"{path}/"), stoker.open(path, format="image")):
        same(table[:], stoker.open(folder)[:])
        assert table.fields["label"].names == ["bee", "cat", "dog"]


@pytest.mark.parametrize("prefixes", [("", ""), ("train/", "val/"), ("images/", "")])
def test_a_class_has_one_code_in_the_archives_of_all_splits(tmp_path, prefixes):
    pack(write_classes(tmp_path / "a", ["bee", "cat", "dog"]), tmp_path / "train.zip", prefixes[0])
    pack(write_classes(tmp_path / "b", ["cat", "dog"]), tmp_path / "val.zip", prefixes[1])
    assert stoker.open(tmp_path / "val.zip")["label"][:].tolist() == [1] * 3 + [2] * 3
    with pytest.raises(stoker.DataError, match="several splits"):
        stoker.open(tmp_path / "*.zip")


def test_splits_inside_one_archive(tmp_path):
    write_classes(tmp_path / "data/train", ["bee", "cat"])
    write_classes(tmp_path / "data/val", ["cat"])
    path = pack(tmp_path / "data", tmp_path / "a.zip")
    assert stoker.open(path / "val")["label"][:].tolist() == [1] * 3
    with pytest.raises(stoker.DataError, match="several splits"):
        stoker.open(path)


def test_the_parts_of_a_download(tmp_path):
    (parts := tmp_path / "parts").mkdir()
    pack(write_classes(tmp_path / "a", ["cat"], 1), parts / "1.zip", "photos/")
    pack(write_classes(tmp_path / "b", ["cat", "dog"], 1), parts / "2.zip", "photos/")
    for source in (parts, parts / "*.zip", sorted(parts.iterdir())):
        assert labels(stoker.open(source)) == ["cat", "cat", "dog"]
    assert len(stoker.open(parts / "*.zip/photos/cat")) == 2


def test_archives_inside_an_archive(tmp_path):
    (inner := tmp_path / "inner").mkdir()
    for name in write_classes(tmp_path / "data").iterdir():
        pack(name, inner / f"{name.name}.tar")
    table = stoker.open(f"{pack(inner, tmp_path / 'a.tar')}/*.tar/")
    same(table[:], stoker.open(tmp_path / "data")[:])
    path = write_zip(tmp_path / "b.zip", {"a.txt": "a"})
    for _ in range(4):
        write_zip(path, {"b.zip": path.read_bytes()})
    with pytest.raises(stoker.DataError, match="nested"):
        stoker.open(tmp_path / "b.zip")


def test_an_archive_of_one_table_is_that_table(tmp_path):
    text = b"x,y\n1,2\n3,4\n"
    zipped = write_zip(tmp_path / "t.csv.zip", {"t.csv": text, "__MACOSX/._t.csv": "junk"}, 8)
    for path in (zipped, write_tar(tmp_path / "a.tar", [("._t.csv", b"junk"), ("t.csv", text)])):
        assert stoker.open(path)["y"][:].tolist() == [2, 4]
        assert [row["y"] for row in stoker.stream(path)] == [2, 4]
    assert stoker.open(tmp_path / "a.tar", format="tar")[0] == {"csv": text}


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_zarr_in_its_own_zip_store(tmp_path, version):
    for number in (1, 2):
        with zarr.storage.ZipStore(tmp_path / f"{number}.zarr.zip", mode="w") as store:
            group = zarr.open_group(store, mode="w", zarr_format=version)
            group.create_array("x", data=numbers(5, 3, seed=number), chunks=(2, 3))
            group.attrs["n"] = number
    both = np.concatenate([numbers(5, 3, seed=number) for number in (1, 2)])
    same(stoker.open(tmp_path / "1.zarr.zip")["x"][:], both[:5])
    for source in (tmp_path, tmp_path / "*.zip"):
        same(stoker.open(source, ["x", "@n"])[:], {"x": both, "@n": np.repeat([1, 2], 5)})


def test_what_is_no_folder_opens_as_before(tmp_path):
    torch.save(torch.ones(2), tmp_path / "a.zip")
    same(stoker.open(tmp_path / "a.zip")[0]["data"], np.ones(2, "f4"))
    with open(tmp_path / "b.zip", "wb") as file:
        np.savez(file, x=np.arange(3))
    same(stoker.open(tmp_path / "b.zip")["x"][:], np.arange(3))
    shard = pack(write_classes(tmp_path / "data"), tmp_path / "c.tar")
    assert list(stoker.open(shard).fields) == ["png"]
    write_classes(tmp_path / "folder.zip")
    assert labels(stoker.open(tmp_path / "folder.zip")) == ["cat"] * 3 + ["dog"] * 3
    put(tmp_path / "both/a.csv", b"x,y\n1,2\n")
    write_zip(tmp_path / "both/a.csv.zip", {"a.csv": "x,y\n1,2\n"})
    assert len(stoker.open(tmp_path / "both")) == 1
    [row] = stoker.stream(tmp_path / "both/a.csv.zip", reader=lambda path: [{"path": path}])
    assert row["path"] == str(tmp_path / "both/a.csv.zip")


def test_parts_with_classes_of_their_own(tmp_path):
    for number, names in enumerate([["cat", "dog"], ["emu"]]):
        folder = write_classes(tmp_path / f"data{number}", names, 1)
        put(folder / "META-INF/MANIFEST.MF", b"")
        pack(folder, tmp_path / f"part{number}.zip", "train/")
    for source in ("part*.zip/train", "part*.zip"):
        table = stoker.open(tmp_path / source)
        assert labels(table) == table.fields["label"].names == ["cat", "dog", "emu"]


def test_a_split_with_one_class_in_another_kind_of_archive(tmp_path):
    pack(write_classes(tmp_path / "a"), tmp_path / "train.zip", "train/")
    pack(write_classes(tmp_path / "b", ["dog"]), tmp_path / "test.tar", "test/")
    assert stoker.open(f"{tmp_path}/test.tar/")["label"][:].tolist() == [1] * 3


def test_a_reader_sees_the_folder_of_a_member(tmp_path):
    path = pack(write_classes(tmp_path / "a", count=1), tmp_path / "a.zip")
    rows = stoker.stream(f"{path}/", reader=lambda each: [Path(each).parent.name])
    assert [row["data"] for row in rows] == ["cat", "dog"]
