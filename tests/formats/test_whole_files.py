"""`format="bytes"`."""

import gzip

import pytest

import stoker
from tests.archives import write_classes
from tests.support import check_loading, same
from tests.vision_files import put


def test_any_file_is_a_row(tmp_path, system):
    files = {
        "1.dcm": b"a\0",
        "2": b"",
        "3.csv": b"x,y",
        "10.gz": gzip.compress(b"b"),
        "11.zip": b"PK",
    }
    for name, data in (files | {"README.md": b"", ".hidden": b""}).items():
        put(tmp_path / name, data)
    table = stoker.open(tmp_path, format="bytes")
    assert list(table.fields) == ["data"] and table["data"][:].tolist() == list(files.values())
    check_loading(table, lambda batch: batch["data"])
    (tmp_path / "2").unlink()
    with pytest.raises(stoker.DataError, match="2: cannot read"):
        table[:]


def test_class_folders_give_labels_unless_they_are_in_doubt(tmp_path):
    table = stoker.open(
        write_classes(tmp_path / "north"), {"image": "data", "label": "label"}, format="bytes"
    )
    same(table.decode("image")[:], stoker.open(tmp_path / "north")[:])
    write_classes(tmp_path / "south")
    assert list(stoker.open(tmp_path, format="bytes").fields) == ["data"]
    named = stoker.open(tmp_path, format="bytes", classes=["dog", "cat"])
    assert named["label"][:].tolist() == [1, 1, 1, 0, 0, 0] * 2


def test_the_error_for_an_unknown_format_names_the_other_ways(tmp_path):
    put(tmp_path / "a.tfrecord", bytes(range(9, 99)))
    with pytest.raises(stoker.DataError, match=r"format='bytes'.*open\(dataset\).*\.cache\(\)"):
        stoker.open(tmp_path / "a.tfrecord")
