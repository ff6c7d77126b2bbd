"""JSON Lines and JSON documents, against `json`."""

import gzip
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.storage import cache_folder
from tests.formats.helpers import (
    ROWS,
    agrees,
    json_lines,
    plain,
    read_all,
    streamed_values,
)
from tests.support import ids, same


@pytest.mark.parametrize("indent", [None, 0, 2])
def test_json_documents(tmp_path, caplog, indent):
    records = [{"q": 'a}"], \n', "n": [1, 2]}, {"q": "b", "n": []}]
    document = {"about": {"data": [0], "e": {}}, "data": records, "deep": {"er": records[1:]}}
    (path := tmp_path / "a.json").write_text(json.dumps(document, indent=indent))
    questions = [record["q"] for record in records]
    assert stoker.open(path, group="data")["q"][:].tolist() == questions
    assert streamed_values(path, "q", group="deep/er") == ["b"] and not caplog.text
    assert stoker.open(path, list(document))[0] == document
    for group, words in (("date", "keys there are: 'about', 'data'"), ("deep", "expected a list")):
        with pytest.raises(stoker.DataError, match=words):
            stoker.open(path, group=group)
    path.write_text(json.dumps(document, indent=indent)[:-9])
    with pytest.raises(stoker.DataError, match="truncated"):
        stoker.open(path, group="data")
    path.write_text("\n".join(json.dumps(record, indent=indent) for record in records))
    (tmp_path / "b.json").write_text(json.dumps(records[0], indent=indent))
    assert stoker.open(tmp_path)["q"][:].tolist() == [*questions, questions[0]]


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + json_lines(ROWS).encode(),
        json_lines(ROWS).encode("utf-16"),
        json_lines(ROWS).encode("utf-16-be"),
        json_lines(ROWS, "\r\n").encode(),
        json_lines(ROWS, " \n\n \r\n").encode(),
        json_lines(ROWS).strip().encode(),
        json.dumps(ROWS, indent=2).encode(),
        json.dumps(ROWS).encode("utf-8-sig"),
    ],
    ids=range(8),
)
def test_json_as_people_save_it(tmp_path, memory, small_chunks, content):
    (path := tmp_path / "a.json").write_bytes(content)
    assert read_all(path) == ROWS


LEAVES = [
    st.none(),
    st.booleans(),
    st.integers(-9, 9),
    st.integers(),
    st.floats(),
    st.text(max_size=3),
    st.just("2020-01-02"),
    st.just("\ud800"),
]


KINDS = st.recursive(
    st.sampled_from(LEAVES),
    lambda kinds: st.one_of(
        st.builds(st.one_of, kinds, kinds),
        kinds.map(lambda kind: st.lists(kind, max_size=2)),
        kinds.map(lambda kind: st.lists(kind, min_size=2, max_size=2)),
        kinds.map(lambda kind: st.dictionaries(st.sampled_from("ab"), kind)),
    ),
    max_leaves=3,
)


@given(st.data(), st.sampled_from(["1GB", 0]))
def test_any_records_have_the_values_of_json_loads(tmp_path_factory, small_chunks, data, budget):
    stoker.configure(memory=budget)
    record = st.fixed_dictionaries({"a": data.draw(KINDS)}, optional={"b": data.draw(KINDS)})
    rows = data.draw(st.lists(record, min_size=1, max_size=12))
    (path := tmp_path_factory.mktemp("json") / "a.jsonl").write_text(
        "\n".join(map(json.dumps, rows))
    )
    table = stoker.open(path)
    for found in (list(table), [table[n] for n in range(len(rows))], list(table.cache())):
        assert agrees(
            [plain(row) for row in found],
            [{name: row.get(name) for name in table.fields} for row in rows],
        )


def test_what_first_shows_far_into_a_file(tmp_path, memory, caplog):
    rows = [{"x": n, "pad": "." * 500} for n in range(3000)]
    (path := tmp_path / "a.jsonl").write_text(json_lines([*rows, {"x": 0.5, "pad": "", "late": 7}]))
    for _ in range(2):  # the second time, from the cached index
        table = stoker.open(path)
        same(table[[3000, 1]]["x"], np.array([0.5, 1]))
        same(table[[3000, 1]]["late"], np.array([7, math.nan]))
    assert len(cache_folder.entries()) == 1
    with pytest.raises(stoker.DataError, match="line 3001, field 'late'.*fields="):
        list(stoker.stream(path))
    assert ids(stoker.DataLoader(stoker.stream(path, ["x"]), 64), "x")[-2:] == [2999, 0.5]
    assert "float64 from here on" in caplog.text
    path.write_text(json_lines(rows[::-1]))
    assert stoker.open(path)["x"][0] == 2999


def test_nested_records(tmp_path, memory):
    (path := tmp_path / "a.jsonl").write_text(
        json_lines([{"meta": {"n": n, "tags": [n, "x"]}} for n in range(3)])
    )
    assert stoker.open(path).map(lambda row: {"tag": row["meta"]["tags"][1]})[2] == {"tag": "x"}
    same(stoker.open(path, {"n": "meta/n"})["n"][:], np.arange(3))
    with pytest.raises(stoker.DataError, match="mean 'meta'"):
        stoker.open(path, ["mata"])


@pytest.mark.parametrize(
    "line",
    [
        b'{"a": 1',
        b'{"a": 1}{"a": 2}',
        b"7",
        b'{"a": "\xff"}',
        b'{"a":' + b"[" * 9999 + b"]" * 9999 + b"}",
    ],
    ids=range(5),
)
def test_a_broken_line_is_named(tmp_path, small_chunks, line):
    (path := tmp_path / "a.jsonl.gz").write_bytes(
        gzip.compress(b'{"a": 0}\n\n' * 50 + line + b'\n{"a": 0}')
    )
    for attempt in (stoker.open, lambda path: list(stoker.stream(path))):
        with pytest.raises(stoker.DataError, match="a.jsonl.gz, line 101"):
            attempt(path)


def test_a_line_beyond_the_limit(tmp_path):
    (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b"{" + b" " * (1 << 24), 1) * 4096)
    with pytest.raises(stoker.DataError, match="line 1.*limit of 128 MiB"):
        stoker.open(path)


def test_a_stream_of_floats_with_missing_ones(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"a": {"b": 1.5}}\n{"a": {"b": null}}\n')
    same([row["a/b"] for row in stoker.stream(path, ["a/b"])], [1.5, math.nan])


@pytest.mark.parametrize("late", [{"n": 1}, {"n": 1, "m": 2}, {"n": 1, "m": {"a": 2}}], ids=str)
@pytest.mark.parametrize("budget", ["1GB", "6KB", "1KB"])
def test_compressed_text_that_turns_out_to_be_needed(
    tmp_path, monkeypatch, small_chunks, late, budget
):
    """The chunks before a late field, or before the budget was full, have not been spooled."""
    monkeypatch.setenv("STOKER_MEMORY", budget)
    rows = [{"n": n} for n in range(900)]
    rows[500] = late
    for start in (0, 300, 600):
        lines = json_lines(rows[start : start + 300]).encode()
        members = (lines[at : at + 100] for at in range(0, len(lines), 100))
        (tmp_path / f"{start}.jsonl.gz").write_bytes(b"".join(map(gzip.compress, members)))
    found = stoker.open(tmp_path)[::-1]
    assert found["n"].tolist() == [row["n"] for row in rows[::-1]]
    assert "m" not in late or found["m"][-501] == late["m"]
