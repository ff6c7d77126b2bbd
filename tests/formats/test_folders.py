"""A folder or a glob gives its data: one split of it, and not the files that lie beside it."""

import io
import json
import re
import tarfile
import wave

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import stoker


def write(folder, names):
    """Writes each file with one row, in the format that its extension names."""
    for number, name in enumerate(names.split(",")):
        path, frame = folder / name, pd.DataFrame({"n": [number], "m": [0]})
        path.parent.mkdir(parents=True, exist_ok=True)
        match path.suffix:
            case ".parquet":
                frame.to_parquet(path)
            case ".csv":
                frame.to_csv(path, index=False)
            case ".jsonl" | ".json":
                path.write_text(json.dumps({"n": number}) + "\n")
            case ".npy":
                np.save(path, [number])
            case ".png" | ".jpg":
                Image.new("RGB", (2, 2)).save(path)
            case ".wav":
                with wave.open(str(path), "wb") as file:
                    file.setparams((1, 2, 16000, 0, "NONE", ""))
                    file.writeframes(np.array([1, 2, 3], "<i2").tobytes())
            case _:
                path.write_bytes(b"word\n")
    return [folder / name for name in names.split(",")]


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("data/train-00000-of-00004.parquet,data/test-00000-of-00001.parquet", "train, test"),
        ("train-0-of-1-9ab.parquet,validation-0-of-1-f3c.parquet", "train, validation"),
        ("train.csv,test.csv,sample_submission.csv", "train, test"),
        ("en/train.jsonl,en/dev.jsonl,fr/dev.jsonl", "train, dev"),
        ("wiki.train.txt,wiki.valid.txt,wiki.test.txt", "train, validation, test"),
        ("X_train.npy,X_test.npy", "train, test"),
        ("trainval/a.csv,testdata/a.csv", "train, test"),
        ("trn.csv,holdout.csv", "train, holdout"),
        ("trainData.csv,TEST.csv", "train, test"),
        ("split=train/0.parquet,split=eval/0.parquet", "train, evaluation"),
        ("train2017/1.jpg,val2017/2.jpg,unlabeled2017/3.jpg", "train, validation"),
        ("Training/cat/0.png,Testing/cat/0.png", "train, test"),
        ("cat/seg_train/0.png,cat/seg_test/0.png,cat/seg_pred/0.png", "train, test"),
    ],
)
def test_splits_are_mixed_only_from_a_list(tmp_path, names, splits):
    paths = write(tmp_path, names)
    openers = [stoker.open, lambda source: stoker.stream(source, reader=lambda _: [0])]
    openers += [stoker.stream] * (paths[0].suffix in (".parquet", ".csv", ".jsonl", ".txt"))
    for source in (tmp_path, tmp_path / "**" / f"*{paths[0].suffix}"):
        for opener in openers:
            with pytest.raises(stoker.DataError, match=rf"splits \({splits}\).*A list"):
                opener(source)
    assert len(stoker.open(paths)) == len(paths)


def test_the_remedies_for_mixed_splits_work(tmp_path):
    write(tmp_path, "hub/train-0.csv,hub/train-1.csv,hub/test-0.csv,train/a.csv,val/a.csv")
    assert stoker.open(tmp_path / "hub/*train*")["n"][:].tolist() == [0, 1]
    assert stoker.open(tmp_path / "val")["n"][:].tolist() == [4]
    assert stoker.open([tmp_path / "train", tmp_path / "val"])["n"][:].tolist() == [3, 4]
    assert stoker.open(tmp_path / "{train,val}/*.csv")["n"][:].tolist() == [3, 4]


def test_a_glob_keeps_the_tables_that_are_folders_of_parts(tmp_path):
    write(tmp_path, "a.parquet,b.parquet/part-0.parquet,b.parquet/_SUCCESS,c.parquet/0.parquet")
    for pattern in ("*.parquet", "**/*.parquet"):
        assert stoker.open(tmp_path / pattern)["n"][:].tolist() == [0, 1, 3]
        assert [row["n"] for row in stoker.stream(tmp_path / pattern)] == [0, 1, 3]


def test_the_remedy_for_a_glob_of_folders_works(tmp_path):
    write(tmp_path, "year=2019/a.csv,year=2020/a.csv,year=2021/a.csv")
    with pytest.raises(stoker.DataError, match=r"folders, add '/\*\*'"):
        stoker.open(tmp_path / "year=202*")
    assert stoker.open(tmp_path / "year=202*/**")["year"][:].tolist() == [2020, 2021]


@pytest.mark.parametrize("read", [stoker.open, stoker.stream])
def test_a_json_file_that_describes_the_data_is_no_row(tmp_path, read):
    write(tmp_path, "hub/a.parquet,hub/dataset_infos.json,own/a.jsonl,own/dataset-metadata.json")
    assert [row["n"] for row in read(tmp_path / "hub")] == [0]
    assert [row["n"] for row in read(tmp_path / "own")] == [2]
    write(tmp_path, "own/stats.json")
    with pytest.raises(stoker.DataError, match=r"stats.json may hold rows.*'\*.jsonl\*'"):
        read(tmp_path / "own")
    assert [row["n"] for row in read(tmp_path / "own/*.jsonl*")] == [2]


def test_groups_of_several_splits_are_not_one_table(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["train/a/x"], file["train/b/x"], file["test/a/x"] = [1], [2], [3]
    with pytest.raises(stoker.DataError, match=r"splits \(train, test\).*group="):
        stoker.open(path, group="*/*")
    assert stoker.open(path, group="train/*")["x"][:].tolist() == [1, 2]


@pytest.mark.parametrize(
    "names",
    [
        "bullet train/0.png,test tube/0.png,valley/0.png",
        "train/test_0.png,apple/test_1.png",
        "a test.txt,the train.txt,emma.txt",
        "contest.csv,trainer.csv,interval.csv",
        "train-0.csv,train-1.csv,extra.csv",
    ],
)
def test_words_that_name_no_split_are_not_refused(tmp_path, names):
    paths = write(tmp_path / "train_and_test", names)
    assert len(stoker.open(tmp_path / "train_and_test")) == len(paths)


@pytest.mark.parametrize(
    ("names", "left_out", "read"),
    [
        ("0.wav,1.wav,metadata.csv", "2 .wav files.*audio", "*.csv"),
        ("0.wav,0.txt", "1 .wav files.*audio", "*.txt"),
        ("0.wav,1.wav,2.wav,3.wav,cover.jpg", "4 .wav files", "*.jpg"),
        ("0.nii.gz,1.nii.gz,dataset.json", "2 .nii.gz files", "*.json"),
        ("0.txt,1.txt,2.txt,labels.csv", "3 .txt files", "*.csv"),
    ],
)
def test_a_folder_is_not_taken_for_the_files_that_describe_its_data(
    tmp_path, names, left_out, read
):
    write(tmp_path, names)
    with pytest.raises(stoker.DataError, match=left_out):
        stoker.open(tmp_path)
    assert len(stoker.open(tmp_path / read)) == 1


def test_a_folder_of_sounds_is_named_and_the_remedy_reads_it(tmp_path):
    write(tmp_path, "0.wav,1.wav,README.txt,LICENSE")
    with pytest.raises(stoker.DataError, match=r"0.wav: this is an audio file.*\.map"):
        stoker.open(tmp_path)

    def load(row):
        with wave.open(row["path"]) as file:
            return {"audio": np.frombuffer(file.readframes(3), "<i2")}

    paths = [str(path) for path in tmp_path.glob("*.wav")]
    assert stoker.open({"path": paths}).map(load)["audio"][:].tolist() == [[1, 2, 3]] * 2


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
    write(tmp_path, names)
    assert len(stoker.open(tmp_path, **options)) == rows


def image(kind):
    Image.new("L", (4, 4)).save(stream := io.BytesIO(), kind)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (b"RIFF\x24\0\0\0WAVEfmt " + bytes(40), "audio"),
        (b"NIST_1A\n   1024\n" + bytes(40), "audio"),
        (b"\0\0\0\x18ftypisom" + bytes(40), "video"),
        ((348).to_bytes(344, "little") + b"n+1\0" + bytes(8), "NIfTI"),
        (b"\x1f\x8b\x08\0" + bytes(8), "gzip. Decompress it"),
        *((image(kind), "an image") for kind in ("PNG", "JPEG", "TIFF", "BMP", "PPM")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_is_read_as_values_only_if_that_is_asked_for(tmp_path, data, kind):
    (path := tmp_path / "a.dat").write_bytes(data)
    with pytest.raises(stoker.DataError, match=f"headerless.*{kind}.*offset=0"):
        stoker.open(path, dtype="uint8")
    assert stoker.open(path, dtype="uint8", offset=0)["data"][:].tobytes() == data


@pytest.mark.parametrize(
    "header",
    [
        np.array([0x801, 2], ">i4"),
        np.array([0x803, 2, 1, 1], ">i4"),
        np.pad(np.array([20240520, 1, 2], "<i4"), (0, 253)),
    ],
)
def test_the_offset_that_an_error_gives_skips_the_header(tmp_path, header):
    (path := tmp_path / "a.bin").write_bytes(header.tobytes() + b"\7\3")
    with pytest.raises(stoker.DataError) as error:
        stoker.open(path, dtype="uint8")
    offset = int(re.search(r"Pass offset=(\d+)", str(error.value))[1])
    assert stoker.open(path, dtype="uint8", offset=offset)["data"][:].tolist() == [7, 3]


@pytest.mark.parametrize("fields", [None, ["mp3"]])
@pytest.mark.parametrize("stems", [["a", "Song 2.0"], ["Song 2.0", "a"]])
@pytest.mark.parametrize("opener", [stoker.open, stoker.stream])
def test_an_error_points_to_a_dot_in_the_stem_of_a_member(tmp_path, opener, stems, fields):
    def read(stems):
        with tarfile.open(tmp_path / "a.tar", "w") as archive:
            for stem in stems:
                archive.addfile(tarfile.TarInfo(f"{stem}.mp3"))
        return list(opener(tmp_path / "a.tar", fields))

    with pytest.raises(stoker.DataError, match="first dot.*'0.mp3'"):
        read(stems)
    assert len(read([stem.replace(".", "_") for stem in stems])) == 2


@pytest.mark.parametrize("legacy", [False, True])
def test_lists_in_a_pt_file_that_have_an_item_for_each_row_are_fields(tmp_path, legacy):
    x = torch.arange(6.0).reshape(3, 2)
    saved = {
        "y": [0, 1, 300],
        "x": x,
        "name": ("a", "b", "c"),
        "ids": [[1], [2, 3], []],
        "clip": [torch.ones(n) for n in (1, 2, 3)],
        "meta": [{"age": age} for age in (7.5, 8.5, 9.5)],
        "classes": ["cat", "dog"],
        "views": [x, -x],
    }
    for name in ("a.pt", "b.pt"):
        torch.save(saved, tmp_path / name, _use_new_zipfile_serialization=not legacy)
    row = stoker.open(tmp_path, rows=0)[4]
    assert {name: np.asarray(value).tolist() for name, value in row.items()} == {
        "y": 1,
        "x": [2, 3],
        "name": "b",
        "ids": [2, 3],
        "clip": [1, 1],
        "meta/age": 8.5,
        "classes/0": "cat",
        "classes/1": "dog",
        "views/0": [2, 3],
        "views/1": [-2, -3],
    }
    assert stoker.open(tmp_path, ["x", "y/2"], rows=0)["y/2"][:].tolist() == [300] * 6
    assert stoker.open(tmp_path, ["meta/age"], rows=0)[0]["meta/age"] == 7.5
    torch.save(([x[0], x[1]], [5, 6]), tmp_path / "a.pt")
    assert stoker.open(tmp_path / "a.pt", rows=0)["1"][:].tolist() == [5, 6]


def test_a_list_of_samples_in_a_pt_file_needs_rows(tmp_path):
    torch.save([{"y": 1}, {"y": 2}], path := tmp_path / "a.pt")
    with pytest.raises(stoker.DataError, match="list of 2 samples.*rows=0.*rows='file'"):
        stoker.open(path)
    assert stoker.open(path, rows=0)["y"][:].tolist() == [1, 2]
    assert list(stoker.open(path, rows="file")) == [{"0/y": 1, "1/y": 2}]
