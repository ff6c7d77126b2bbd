"""Training and test data never become one table by accident."""

import h5py
import pytest

import stoker
from tests.formats.helpers import write_one_row_each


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
    paths = write_one_row_each(tmp_path, names)
    openers = [stoker.open, lambda source: stoker.stream(source, reader=lambda _: [0])]
    openers += [stoker.stream] * (paths[0].suffix in (".parquet", ".csv", ".jsonl", ".txt"))
    for source in (tmp_path, tmp_path / "**" / f"*{paths[0].suffix}"):
        for opener in openers:
            with pytest.raises(stoker.DataError, match=rf"splits \({splits}\).*A list"):
                opener(source)
    assert len(stoker.open(paths)) == len(paths)


def test_the_remedies_for_mixed_splits_work(tmp_path):
    write_one_row_each(
        tmp_path, "hub/train-0.csv,hub/train-1.csv,hub/test-0.csv,train/a.csv,val/a.csv"
    )
    assert stoker.open(tmp_path / "hub/*train*")["n"][:].tolist() == [0, 1]
    assert stoker.open(tmp_path / "val")["n"][:].tolist() == [4]
    assert stoker.open([tmp_path / "train", tmp_path / "val"])["n"][:].tolist() == [3, 4]
    assert stoker.open(tmp_path / "{train,val}/*.csv")["n"][:].tolist() == [3, 4]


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
    paths = write_one_row_each(tmp_path / "train_and_test", names)
    assert len(stoker.open(tmp_path / "train_and_test")) == len(paths)
