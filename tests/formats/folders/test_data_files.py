"""Which files of a folder are its data."""

import pytest
import safetensors.torch
import torch

import stoker
from tests import vision_files
from tests.formats.helpers import write_one_row_each


def test_minor_formats_give_way_in_a_folder(tmp_path):
    (tmp_path / "a.txt").write_text('{"x": 1}\n')
    assert stoker.open(tmp_path)["x"][:].tolist() == [1]
    (tmp_path / "a.txt").write_text("x\n1\n")
    assert stoker.open(tmp_path, format="csv")["x"][:].tolist() == [1]
    (tmp_path / "README.md").write_text("about")
    assert stoker.open(tmp_path)["text"][:].tolist() == ["x", "1"]
    vision_files.photo(4, 4).save(tmp_path / "a.png")
    safetensors.torch.save_file({"x": torch.ones(1)}, tmp_path / "a.safetensors")
    assert list(stoker.open(tmp_path).fields) == ["image"]
    assert len(stoker.open(tmp_path, format="text")) == 2


@pytest.mark.parametrize("read", [stoker.open, stoker.stream])
def test_a_json_file_that_describes_the_data_is_no_row(tmp_path, read):
    write_one_row_each(
        tmp_path, "hub/a.parquet,hub/dataset_infos.json,own/a.jsonl,own/dataset-metadata.json"
    )
    assert [row["n"] for row in read(tmp_path / "hub")] == [0]
    assert [row["n"] for row in read(tmp_path / "own")] == [2]
    write_one_row_each(tmp_path, "own/stats.json")
    with pytest.raises(stoker.DataError, match=r"stats.json may hold rows.*'\*.jsonl\*'"):
        read(tmp_path / "own")
    assert [row["n"] for row in read(tmp_path / "own/*.jsonl*")] == [2]


@pytest.mark.parametrize(
    ("names", "left_out", "read"),
    [
        ("0.dcm,1.dcm,metadata.csv", "2 .dcm files", "*.csv"),
        ("0.dcm,0.txt", "1 .dcm files", "*.txt"),
        ("0.wav,1.wav,2.wav,3.wav,cover.jpg", "4 .wav files", "*.jpg"),
        ("0.mha.gz,1.mha.gz,dataset.json", "2 .mha.gz files", "*.json"),
        ("0.txt,1.txt,2.txt,labels.csv", "3 .txt files", "*.csv"),
    ],
)
def test_a_folder_is_not_taken_for_the_files_that_describe_its_data(
    tmp_path, names, left_out, read
):
    write_one_row_each(tmp_path, names)
    with pytest.raises(stoker.DataError, match=left_out):
        stoker.open(tmp_path)
    assert len(stoker.open(tmp_path / read)) == 1


@pytest.mark.parametrize(
    ("names", "field", "rows"),
    [
        ("0.wav,1.wav,README.txt,LICENSE", "audio", 2),
        ("0.wav,1.wav,metadata.csv", "audio", 2),
        ("0.wav,0.txt", "audio", 1),
        ("0.wav,0.npy,1.wav,1.npy", "data", 2),
        ("0.jpg,1.jpg,film.mp4", "image", 2),
        ("0.csv,example.wav", "n", 1),
        ("0.txt,1.txt,2.txt,example.wav", "text", 3),
        ("0.jsonl,1.jsonl,example.wav,example.mp4", "n", 2),
    ],
)
def test_sounds_and_videos_give_way_to_all_but_their_labels(tmp_path, names, field, rows):
    write_one_row_each(tmp_path, names)
    assert len(stoker.open(tmp_path)[field][:]) == rows


@pytest.mark.parametrize(
    ("names", "options", "rows"),
    [
        ("a.txt,license_plates.txt,README.txt,sub/LICENSE.TXT", {}, 2),
        ("a.csv,a.pkl,load.py,plot.py,paper.pdf,README.md,Makefile", {}, 1),
        ("a.jsonl,vocab.txt,merges.txt", {}, 1),
        ("0.jpg,0.txt,1.jpg,1.txt,classes.txt,0.pts,1.pts,0.xml,1.xml", {}, 2),
        ("0.bin,1.bin,README,notes.txt,prepare.py", {"dtype": "uint8"}, 10),
    ],
)
def test_what_lies_beside_data_is_left_out(tmp_path, names, options, rows):
    write_one_row_each(tmp_path, names)
    assert len(stoker.open(tmp_path, **options)) == rows
