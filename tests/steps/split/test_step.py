"""Splits: at random, by groups and stratified."""

import tarfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from tests.support import counting, ids


@given(st.lists(st.integers(0, 6), max_size=80), st.sampled_from([[0.8, 0.2], [0.5, 0, 0.3, 0.2]]))
def test_a_stratified_split_keeps_counts_and_shares(labels, sizes):
    labels = np.array(labels, int)
    table = stoker.open({"y": labels, "i": np.arange(len(labels))})
    parts = table.split(sizes, seed=3, stratify="y")
    assert list(map(len, parts)) == list(map(len, table.split(sizes)))
    assert sorted(ids([part[:] for part in parts])) == list(range(len(labels)))
    for part in parts:
        fair = np.bincount(labels, minlength=7) * len(part) / max(len(labels), 1)
        assert np.abs(np.bincount(part["y"][:], minlength=7) - fair).max() <= 1


def test_a_stratified_split_by_groups():
    patients = np.repeat(np.arange(100), 3)
    table = stoker.open({"patient": patients, "ill": patients % 10 == 0, "age": np.arange(300.0)})
    splits = [table.split([0.8, 0.2], seed, "patient", "ill") for seed in (0, 1)]
    for train, val in splits:
        assert not set(train["patient"]) & set(val["patient"])
        assert (len(val), val["ill"][:].sum()) == (60, 6)
    assert set(splits[0][1]["patient"]) != set(splits[1][1]["patient"])
    with pytest.raises(stoker.DataError, match="no classes"):
        table.split([0.8, 0.2], stratify="age")


@given(st.integers(0, 200), st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(-5, 5))
def test_a_split_is_a_partition_with_the_sizes_of_random_split(length, shares, seed):
    sizes = [share / sum(shares) for share in shares]
    parts = [part["i"][:].tolist() for part in counting(length).split(sizes, seed)]
    assert sorted(row for part in parts for row in part) == list(range(length))
    assert parts == [part["i"][:].tolist() for part in counting(length).split(sizes, seed)]
    if sum(sizes) <= 1 and min(map(len, parts)):
        assert list(map(len, parts)) == list(
            map(len, torch.utils.data.random_split(range(length), sizes))
        )


def test_split_by():
    table = stoker.open({"who": np.repeat(list("abcdefghij"), 5)})
    train, val = table.split([0.8, 0.2], by="who")
    assert (len(train), len(val)) == (40, 10) and not set(train["who"]) & set(val["who"])
    assert [len(part) for part in table.split([0.99, 0.01], by="who")] == [45, 5]
    assert set(table.split([0.8, 0.2], seed=1, by="who")[1]["who"]) != set(val["who"])
    with pytest.raises(ValueError, match="sum to 1"):
        table.split([0.5, 0.6])


def test_a_split_by_a_field_with_a_hidden_name_reads_every_row(tmp_path):
    for shard in range(3):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for stem in np.roll(range(9), shard):
                archive.addfile(tarfile.TarInfo(f"{stem}.txt"))
    names = stoker.open({"name": list("abc") * 4})
    remade = names.map(lambda row: {"_stem": row["name"]})
    for table in (stoker.open(tmp_path), names.select({"_stem": "name"}), remade.select([])):
        train, val = (set(part["_stem"][:]) for part in table.split([0.5, 0.5], by="_stem"))
        assert train and val and not train & val


def test_stratified_groups_are_the_same_in_every_version_of_python():
    """Python's `sum` of these sizes is 1 from 3.12, and a little less before."""
    table = stoker.open({"g": np.arange(30) // 2, "y": np.arange(30) // 10})
    parts = table.split([0.7, 0.2, 0.1], by="g", stratify="y", seed=0)
    assert [np.unique(part["g"][:]).tolist() for part in parts[1:]] == [[2, 6, 11], [9]]
