"""Delta tables against `deltalake`: in buckets, in forked workers, and without the extra."""

import json
import multiprocessing
import sys

import deltalake
import pyarrow as pa
import pytest

import stoker
from tests.formats.helpers import values_of_x

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def write_versions(folder):
    """Leave the rows 2, 3 and 4 live, with a checkpoint before the last."""
    for rows in ([0, 1], [2, 3]):
        deltalake.write_deltalake(folder, pa.table({"x": rows}), mode="overwrite")
    deltalake.DeltaTable(folder).create_checkpoint()
    deltalake.write_deltalake(folder, pa.table({"x": [4]}), mode="append")


def test_a_folder_whose_name_needs_escapes_in_a_url(tmp_path):
    write_versions(tmp_path / "table")
    folder = (tmp_path / "table").rename(tmp_path / "50%25 of #1")
    assert sorted(values_of_x(folder)) == [2, 3, 4]


def test_a_log_in_a_bucket_is_read_from_its_last_checkpoint(server):
    write_versions(server.folder / "table")
    (server.folder / "table/_delta_log" / f"{0:020}.json").write_text("damaged")
    table = stoker.open(f"{server.url}/table", storage_options=server.options)
    assert sorted(table["x"][:].tolist()) == [2, 3, 4]


@pytest.mark.posix
def test_a_forked_worker_can_open_it(tmp_path):
    write_versions(tmp_path)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert sorted(pool.apply(values_of_x, [tmp_path])) == [2, 3, 4]


def test_a_table_whose_rows_were_all_deleted_gives_none(tmp_path):
    write_versions(tmp_path)
    deltalake.DeltaTable(tmp_path).delete()
    with pytest.raises(stoker.DataError):
        stoker.open(tmp_path)


def test_without_the_extra_an_error_names_it(tmp_path, monkeypatch):
    write_versions(tmp_path)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    for source in (tmp_path, tmp_path / "*.parquet"):
        with pytest.raises(ModuleNotFoundError, match=r"stoker\[delta\]"):
            stoker.open(source)


def test_deletion_vectors_are_refused(tmp_path):
    write_versions(tmp_path)
    lines = (tmp_path / "_delta_log" / f"{2:020}.json").read_text().splitlines()
    [added] = [action["add"] for action in map(json.loads, lines) if "add" in action]
    vector = {"storageType": "i", "pathOrInlineDv": "a" * 20, "sizeInBytes": 16, "cardinality": 1}
    features = dict.fromkeys(["readerFeatures", "writerFeatures"], ("deletionVectors",))
    actions = [
        {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}},
        {"remove": {"path": added["path"], "dataChange": True}},
        {"add": added | {"deletionVector": vector}},
    ]
    (tmp_path / "_delta_log" / f"{3:020}.json").write_text("\n".join(map(json.dumps, actions)))
    with pytest.raises(stoker.DataError, match="deletion vectors"):
        stoker.open(tmp_path)
