"""Parquet and text give the same rows, whichever of their columns are kept."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from tests.formats.helpers import json_lines, plain

RECORDS = [{"i": n, "t": "é" * (1 if n < 20 else 3000 + n % 2), "r": {"n": n}} for n in range(120)]


def write_parquet(path):
    table = pa.Table.from_pylist(RECORDS)
    with pq.ParquetWriter(path, table.schema) as writer:
        for start, count in [(0, 20), (20, 0), (20, 50), (70, 50)]:
            writer.write_table(table.slice(start, count))


WRITERS = {
    "a.parquet": write_parquet,
    "a.jsonl": lambda path: path.write_text(json_lines(RECORDS), "utf-8"),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("budget", ["1GB", "300kB", 0])
def test_rows_do_not_depend_on_what_is_kept(tmp_path, small_chunks, name, budget):
    stoker.configure(memory=budget)
    WRITERS[name](tmp_path / name)
    opened = stoker.open(tmp_path / name)
    order = np.random.default_rng(0).permutation(120).tolist()
    for table in (opened, pickle.loads(pickle.dumps(opened))):
        for rows in ([3, 3], [], [119, 0, 20], order, order[::-1], []):
            batch = table[np.array(rows, int)]
            assert plain(batch) == {key: [RECORDS[n][key] for n in rows] for key in "itr"}
            for record in batch["r"]:
                record.clear()  # which must not reach what is kept


def test_a_member_that_a_struct_lacks_is_named(tmp_path):
    write_parquet(tmp_path / "a.parquet")
    with pytest.raises(stoker.DataError, match="a.parquet, field 'r/m'.*'r/n'"):
        stoker.open(tmp_path / "a.parquet", ["r/m"])
