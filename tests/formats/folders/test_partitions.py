"""The keys of Hive's folders and of Delta's log, against Arrow, pandas and `deltalake`."""

import datetime
import decimal
import json
import pickle

import deltalake
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

import stoker

TABLE = pa.table({"x": range(6), "year": [2023, 2024] * 3, "city": ["a/b", "é +", None] * 2})
READERS = pytest.mark.parametrize("read", [stoker.open, stoker.stream])


def rows(source):
    return sorted(source, key=lambda row: row["x"])


def write(folder, kind="parquet", table=TABLE):
    pyarrow.dataset.write_dataset(
        table, folder, format=kind, partitioning=table.column_names[1:], partitioning_flavor="hive"
    )
    return folder


@pytest.mark.parametrize("kind", ["parquet", "csv", "arrow"])
def test_keys_are_fields_like_any_other(tmp_path, kind):
    folder = write(tmp_path / "lr=0.1" / "table", kind)
    for read in [stoker.open] if kind == "arrow" else [stoker.open, stoker.stream]:
        for source in (folder, folder / "*/*/*", sorted(folder.glob("*/*/*"))):
            found = read(source)
            assert list(found.fields) == ["x", "year", "city"]
            assert rows(found) == rows(pickle.loads(pickle.dumps(found))) == TABLE.to_pylist()
        assert rows(read(folder, ["year", "x"])) == TABLE.drop("city").to_pylist()
        assert [row["year"] for row in read(folder, "year")] == [2023] * 3 + [2024] * 3


@READERS
def test_json_lines_in_partitions(tmp_path, read):
    for day in (1, 2):
        (tmp_path / f"day={day}").mkdir()
        (tmp_path / f"day={day}/part.json").write_text(json.dumps({"x": -day}))
    [batch] = stoker.DataLoader(read(tmp_path).as_tuple(), 2)
    assert [each.tolist() for each in batch] == [[-1, -2], [1, 2]]


@READERS
def test_keys_of_the_named_folder_and_above_are_hidden(tmp_path, read):
    write(tmp_path, table=TABLE.slice(0, 2))
    files = sorted(tmp_path.glob("*/*/*"))
    for source in (tmp_path / "year=2023", files[0], files):
        assert list(read(source).fields) == list(pd.read_parquet(source))
    assert rows(read(files[0]).select(["x", "year"])) == [{"x": 0, "year": 2023}]


@pytest.mark.parametrize(
    "keys",
    [["01", "12"], ["-1", "2"], ["1", "a"], ["", "a"], ["a=b", "1.5"], ["2024-01-01", "true"]],
)
def test_values_are_arrows(tmp_path, keys):
    write(tmp_path, table=pa.table({"x": [0, 1], "key": keys}))
    expected = pyarrow.dataset.dataset(tmp_path, partitioning="hive").to_table()
    assert rows(stoker.open(tmp_path)) == rows(expected.to_pylist())


def test_distinct_keys_stay_distinct_and_a_missing_number_is_nan(tmp_path):
    write(tmp_path, table=pa.table({"x": [0, 1], "code": ["01", "1"], "n": [None, 3]}))
    batch = stoker.open(tmp_path)[:]
    assert batch["code"].tolist() == ["01", "1"]
    np.testing.assert_array_equal(batch["n"], [np.nan, 3])


@READERS
def test_a_stored_column_outranks_a_key(tmp_path, read):
    (tmp_path / "day=1").mkdir()
    pq.write_table(pa.table({"x": [0], "day": [1.5]}), tmp_path / "day=1/a.parquet")
    assert rows(read(tmp_path)) == rows(read(tmp_path, ["day", "x"])) == [{"x": 0, "day": 1.5}]


def test_tables_with_other_hidden_keys_are_chained(tmp_path):
    write(tmp_path / "a"), write(tmp_path / "b", table=pa.table({"x": [9], "year": ["all"]}))
    files = [min(tmp_path.glob(f"{name}/**/*.parquet")) for name in "ab"]
    assert stoker.concat(list(map(stoker.open, files)))["x"][:].tolist() == [4, 9]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("checkpoint", [False, True])
def test_deltas_keys_have_the_types_of_its_log(tmp_path, checkpoint):
    keys = {
        "zip": ["007", "12"],
        "city": ["a b/%20", None],
        "flag": [True, False],
        "share": [0.5, 2.0],
        "day": [datetime.date(2024, 1, 2)] * 2,
        "time": [datetime.datetime(2024, 1, 2, 3, 4, 5, 6)] * 2,
        "price": [decimal.Decimal("1.50")] * 2,
    }
    deltalake.write_deltalake(tmp_path, pa.table({"x": [0, 1], **keys}), partition_by=list(keys))
    if checkpoint:
        deltalake.DeltaTable(tmp_path).create_checkpoint()
    expected = rows(deltalake.DeltaTable(tmp_path).to_pyarrow_table().to_pylist())
    assert rows(stoker.open(tmp_path)) == rows(stoker.stream(tmp_path)) == expected


def test_a_delta_table_that_needs_a_newer_reader_is_refused(tmp_path):
    deltalake.write_deltalake(tmp_path, TABLE)
    features = dict.fromkeys(["readerFeatures", "writerFeatures"], ("notInventedYet",))
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7, **features}
    (tmp_path / "_delta_log" / f"{1:020}.json").write_text(json.dumps({"protocol": protocol}))
    with pytest.raises(stoker.DataError, match="notInventedYet"):
        stoker.open(tmp_path)
