"""`Stream.cache`."""

import pickle
import random
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from torchvision.transforms import v2

import stoker
from stoker.runtime import settings
from tests.formats.helpers import json_lines, write_tar
from tests.support import check_loading, same
from tests.vision_files import encoded, put, textured


@pytest.fixture
def lines(tmp_path):
    for file in range(3):
        rows = [{"n": 5 * file + n, "ids": [n + 1] * (n + 1), "text": f"é{n}"} for n in range(5)]
        (tmp_path / f"{file}.jsonl").write_text(json_lines(rows), "utf-8")
    return tmp_path / "*.jsonl"


@pytest.mark.parametrize("disk", [False, True])
def test_the_table_is_what_open_gives(lines, disk):
    table, expected = stoker.stream(lines).cache(disk), stoker.open(lines)
    assert table.fields == expected.fields
    hidden = [..., "_index", "_row", "_file", "_stem", "_segment"]
    same(table.select(hidden)[::-1], expected.select(hidden)[::-1])
    same(table.window({"n": [0, 1]})["n"][:], expected.window({"n": [0, 1]})["n"][:])
    same(table.pack("ids", 6)[:], expected.pack("ids", 6)[:])
    same(pickle.loads(pickle.dumps(table))[:], expected[:])
    check_loading(table, lambda batch: batch["n"].tolist())


@pytest.mark.parametrize("disk", [False, True])
@pytest.mark.parametrize(
    "steps",
    [
        lambda s: s.filter(lambda row: row["n"] % 2).map(lambda row: {"twice": 2 * row["n"]}),
        lambda s: s.select(["ids"]).pack("ids", 6),
        lambda s: s.pad("ids", 3).repeat(2),
        lambda s: stoker.mix([s, s.filter(lambda row: row["n"] < 2)], [1, 1], rows=1).select(
            ["text"]
        ),
    ],
)
def test_steps_come_first(lines, steps, disk):
    stream = steps(stoker.stream(lines))
    same(list(stream.cache(disk)), list(stream))


def test_a_compressed_tar_gets_a_shuffle_and_transforms(tmp_path):
    images = [textured(9 + n, 7, n) for n in range(6)]
    members = [
        (f"{n}.{x}", v)
        for n in range(6)
        for x, v in [("png", encoded(images[n])), ("cls", b"%d" % n)]
    ]
    stream = stoker.stream(write_tar(tmp_path / "a.tgz", members, "w:gz"), {"x": "png", "y": "cls"})
    resize = v2.Compose([v2.Resize((4, 4)), v2.PILToTensor()])
    for table in (stream.cache(), stream.decode("x").cache("v1")):
        table = table.decode("y").transform("x", resize)
        same(table[4], {"x": resize(images[4]).numpy(), "y": np.int64(4)})
        check_loading(table, lambda batch: batch["y"].tolist())


def test_a_database_is_read_once_for_all_runs(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "a.db")) as database, database:
        database.execute("create table t (n, name)")
        database.executemany("insert into t values (?, ?)", [(n, str(n)) for n in range(600)])

    def records(path):
        with closing(sqlite3.connect(path)) as database:
            for n, name in database.execute("select * from t"):
                counted.count += 1
                yield {"n": n, "name": name}

    counted = type("Counted", (), {"count": 0})
    assert stoker.stream(path, reader=records).cache("v1")["n"][:].tolist() == [*range(600)]
    counted.count, stream = 0, stoker.stream(path, reader=records)
    counted.count = 0
    assert stream.cache("v1")[599]["name"] == "599" and not counted.count
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("delete from t where n > 9")
    assert len(stream.cache("v1")) == 10


@pytest.mark.parametrize("disk", [False, "v1"])
@pytest.mark.parametrize(
    ("early", "late"),
    [
        (1, 2.5),
        ("a", None),
        ("a", ["b", "c"]),
        ([1, 2], [1, 2, 3]),
        (np.ones((2, 2)), np.ones((2, 3))),
        (b"a", None),
    ],
)
def test_late_rows_of_another_kind_are_not_cast_to_the_first(tmp_path, early, late, disk):
    put(tmp_path / "a", b"")
    table = stoker.stream(tmp_path / "a", reader=lambda _: [{"x": early}] * 512 + [{"x": late}])
    values = table.cache(disk)["x"][[0, 512]]
    assert [np.asarray(each).tolist() for each in values] == [
        np.asarray(x).tolist() for x in (early, late)
    ]


def test_ranks_get_one_table_from_a_reader_that_shuffles(tmp_path):
    put(tmp_path / "a", b"")
    stream = stoker.stream(tmp_path / "a", reader=lambda _: random.sample(range(99), 99))
    same(stream.shuffle(9).cache()[:], stream.shuffle(9).cache()[:])


def test_a_damaged_entry_is_rebuilt(tmp_path):
    put(tmp_path / "a", b"")
    stream = stoker.stream(tmp_path / "a", reader=lambda _: np.arange(90_000).reshape(-1, 100))
    stream.cache("v1")
    with open(next(settings.cache_dir().glob("*/0.bin")), "r+b") as file:
        file.write(b"damage")
    same(stream.cache("v1")["data"][0], np.arange(100))


def test_what_cannot_be_cached(lines):
    stream = stoker.stream(lines)
    with pytest.raises(ValueError, match="for ever"):
        stream.repeat().cache()
    with pytest.raises(ValueError, match="freeze"):
        stream.map(lambda row, rng: {"x": rng.random()}, rng=True).cache()
    with pytest.raises(ValueError, match="is random"):
        stream.map(lambda row: {"x": random.random()}).filter(lambda row: True).cache()
    with pytest.raises(stoker.DataError, match="no rows"):
        stream.filter(lambda row: False).cache()


def test_rows_in_the_log_of_a_database_count(tmp_path):
    def records(path):
        with closing(sqlite3.connect(path)) as reading:
            yield from (n for (n,) in reading.execute("select * from t"))

    with closing(sqlite3.connect(path := tmp_path / "a.db")) as database:
        database.executescript("pragma journal_mode=wal; create table t (n)")
        for count in (1, 2):
            database.executescript("insert into t values (7)")
            assert len(stoker.stream(path, reader=records).cache("v1")) == count


def test_a_copy_refuses_files_that_have_changed(lines):
    saved = pickle.dumps(stoker.stream(lines).cache())
    (path := lines.with_name("0.jsonl")).write_bytes(path.read_bytes().replace(b"4", b"44"))
    with pytest.raises(stoker.DataError, match="changed since"):
        pickle.loads(saved)[0]
