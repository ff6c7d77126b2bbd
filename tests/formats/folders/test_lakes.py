"""Folders as Spark and Delta write them, against Arrow and Delta's reader."""

import json
import shutil

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from tests.formats.helpers import values_of_x, write_shards


@pytest.mark.parametrize("work", ["_temporary/0", "a=1/_temporary", "_tmp.-ext-10000", "_old"])
def test_work_folders_are_left_out(tmp_path, caplog, work):
    (tmp_path / work).mkdir(parents=True)
    write_shards(tmp_path, [1, 2]), write_shards(tmp_path / work, [3])
    expected = pq.read_table(tmp_path)["x"].to_pylist()
    assert values_of_x(tmp_path) == expected == [1, 2]
    assert values_of_x(tmp_path / "**/*.parquet") == ([1, 2, 3] if work == "_old" else [1, 2])
    assert "left out" in caplog.text
    assert values_of_x(tmp_path / work) == values_of_x(tmp_path / work / "*.parquet") == [3]


def test_other_formats_keep_names_with_an_underscore(tmp_path):
    for number, folder in enumerate(["_noise_", "_temporary"]):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "_a.jsonl").write_text(json.dumps({"x": number}))
    assert values_of_x(tmp_path) == [0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_delta_table_gives_its_live_rows(tmp_path, checkpoint):
    def write(rows, mode):
        table = pa.table({"x": rows, "p": [f"a b/{row % 2}" for row in rows]})
        deltalake.write_deltalake(tmp_path, table, mode=mode, partition_by="p")

    write([0, 1], "error"), write([2, 3, 4], "overwrite")
    if checkpoint:
        deltalake.DeltaTable(tmp_path).create_checkpoint()
        (tmp_path / "_delta_log" / f"{0:020}.json").unlink()
    write([5, 6], "append")
    deltalake.DeltaTable(tmp_path).delete("x = 4")
    expected = sorted(deltalake.DeltaTable(tmp_path).to_pyarrow_table()["x"].to_pylist())
    assert (
        sorted(values_of_x(tmp_path)) == sorted(values_of_x(tmp_path / "*/*.parquet")) == expected
    )
    assert sorted(values_of_x(min(tmp_path.glob("p=*")))) == [2, 6] and expected == [2, 3, 5, 6]
    (tmp_path / "_delta_log" / f"{2:020}.json").unlink()
    with pytest.raises(stoker.DataError, match="Delta log is incomplete"):
        stoker.open(tmp_path)


def test_tables_whose_log_is_not_applied_are_refused_by_name(tmp_path):
    write_shards(tmp_path, [1])
    added = {"add": {"path": "0.parquet", "deletionVector": {"cardinality": 1}}}
    logs = {
        f"_delta_log/{0:020}.json": "Delta",
        "metadata/v1.metadata.json": "Iceberg",
        ".hoodie/a": "Hudi",
    }
    for name, kind in logs.items():
        (log := tmp_path / name).parent.mkdir()
        log.write_text(json.dumps(added))
        with pytest.raises(stoker.DataError, match=kind):
            stoker.open(tmp_path)
        assert values_of_x([tmp_path / "0.parquet"]) == [1]
        shutil.rmtree(log.parent)
