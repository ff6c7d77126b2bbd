"""JSON Lines against `json`, CSV and Parquet against Arrow, and the steps for tokens."""

import bz2
import gzip
import json
import lzma
import math

import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.codecs import compression
from stoker.formats.text import records
from stoker.storage import cache_folder
from stoker.storage.files import File
from tests.support import ids, same

CODECS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": imagecodecs.zstd_encode,
}
ROWS = [
    {"id": n, "words": ["é\u2028", "b"][: n % 3], "day": "2020-01-02", "score": n / 4}
    for n in range(40)
]


def lines(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


def plain(value):
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    return [plain(item) for item in value] if isinstance(value, list) else value


def read_all(path, **options):
    """The rows, which a table in any order and a stream must agree on."""
    table = stoker.open(path, **options)
    rows = [plain(row) for row in table.subset(slice(None, None, -1))][::-1]
    same([plain(row) for row in stoker.stream(path, **options)], rows)
    return rows


@pytest.fixture(params=["1GB", 0], ids=["kept", "parsed each time"])
def memory(request):
    stoker.configure(memory=request.param)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(records, "_CHUNK_BYTES", 64)
    monkeypatch.setattr(compression, "CHUNK", 64)


@pytest.mark.parametrize("extension", CODECS)
def test_several_streams_in_one_file_and_damage_to_any(tmp_path, memory, extension):
    first, second = (CODECS[extension](lines(part).encode()) for part in (ROWS[:25], ROWS[25:]))
    (path := tmp_path / f"a.jsonl{extension}").write_bytes(first + second)
    assert read_all(path) == ROWS
    for damaged in (
        first + second[:-3],
        first + second[:2],
        first + b"?" + second[1:],
        first + second[:20] + b"\0???" + second[24:],
        b"",
    ):
        path.write_bytes(damaged)
        for attempt in (stoker.open, lambda path: list(stoker.DataLoader(stoker.stream(path), 8))):
            with pytest.raises(stoker.DataError, match="a.jsonl"):
                attempt(path)


def test_a_large_bz2_file_is_decoded_block_by_block(tmp_path, monkeypatch):
    data = np.random.default_rng(0).integers(97, 123, 2_500_000, np.uint8).tobytes()
    (path := tmp_path / "a.bz2").write_bytes(
        bz2.compress(data, 1) + bz2.compress(b"") + bz2.compress(b"end")
    )
    monkeypatch.setattr(compression, "_in_order", None)
    assert b"".join(compression.chunks(File(str(path)))) == data + b"end"


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + lines(ROWS).encode(),
        lines(ROWS).encode("utf-16"),
        lines(ROWS).encode("utf-16-be"),
        lines(ROWS, "\r\n").encode(),
        lines(ROWS, " \n\n \r\n").encode(),
        lines(ROWS).strip().encode(),
        json.dumps(ROWS, indent=2).encode(),
        json.dumps(ROWS).encode("utf-8-sig"),
    ],
    ids=range(8),
)
def test_json_as_people_save_it(tmp_path, memory, small_blocks, content):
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


def agrees(found, expected):
    """Equal, but that a missing number is NaN."""
    if isinstance(expected, list):
        return (
            isinstance(found, list)
            and len(found) == len(expected)
            and all(map(agrees, found, expected))
        )
    if isinstance(expected, dict):
        return list(found) == list(expected) and agrees(
            list(found.values()), list(expected.values())
        )
    if expected is None or expected != expected:
        return found is expected or found != found
    return found == expected and isinstance(found, bool) == isinstance(expected, bool)


@given(st.data(), st.sampled_from(["1GB", 0]))
def test_any_records_have_the_values_of_json_loads(tmp_path_factory, small_blocks, data, budget):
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
    (path := tmp_path / "a.jsonl").write_text(lines([*rows, {"x": 0.5, "pad": "", "late": 7}]))
    for _ in range(2):  # the second time, from the cached index
        table = stoker.open(path)
        same(table[[3000, 1]]["x"], np.array([0.5, 1]))
        same(table[[3000, 1]]["late"], np.array([7, math.nan]))
    assert len(cache_folder.entries()) == 1
    with pytest.raises(stoker.DataError, match="line 3001, field 'late'.*fields="):
        list(stoker.stream(path))
    assert ids(stoker.DataLoader(stoker.stream(path, ["x"]), 64), "x")[-2:] == [2999, 0.5]
    assert "float64 from here on" in caplog.text
    path.write_text(lines(rows[::-1]))
    assert stoker.open(path)["x"][0] == 2999


def test_nested_records(tmp_path, memory):
    (path := tmp_path / "a.jsonl").write_text(
        lines([{"meta": {"n": n, "tags": [n, "x"]}} for n in range(3)])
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
def test_a_broken_line_is_named(tmp_path, small_blocks, line):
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


PEOPLE = [
    {"name": "José", "age": 31, "pay": 1.5},
    {"name": 'A "B"\nC', "age": 4, "pay": -20.25},
    {"name": "NA", "age": 50, "pay": 3.0},
]
CSV = 'name,age,pay\nJosé,31,1.5\n"A ""B""\nC",4,-20.25\nNA,50,3\n'


@pytest.mark.parametrize(
    "content",
    [
        CSV.encode(),
        CSV.encode("utf-8-sig"),
        CSV.encode("utf-16"),
        CSV.encode("cp1252"),
        gzip.compress(CSV.encode()),
        CSV.replace(",", "\t").encode(),
        CSV.replace(",", ";").replace(".", ",").encode(),
        ("sep=;\n" + CSV.replace(",", ";")).encode(),
        CSV.replace("5\n", "5\r\n").replace("pay\n", "pay\r\n").strip().encode(),
        CSV.replace("name,age,pay", " name , age,pay ").encode(),
        CSV.replace("5\n", "5\n\n,,\n").encode(),
        ("Staff list\n\n" + CSV).encode(),
        ("Staff list,,\n,,\n" + CSV).encode(),
        CSV.replace("5\n", "5,\n").replace("pay\n", "pay,\n").replace("3\n", "3,\n").encode(),
    ],
    ids=range(14),
)
def test_csv_as_people_save_it(tmp_path, memory, content):
    (path := tmp_path / "a.csv").write_bytes(content)
    assert read_all(path) == PEOPLE


def test_csv_types_and_missing_values(tmp_path, memory, small_blocks):
    body = "".join(f'{n},{n},true,00{n},{2**70},5" nail\n' for n in range(30))
    (path := tmp_path / "a.csv").write_text(f"a,b,c,d,e,f\n{body},x,,9,1,\n")
    table = stoker.open(path, text=["d"])
    same(plain(table[30]), {"a": math.nan, "b": "x", "c": None, "d": "9", "e": "1", "f": ""})
    assert plain(table[7]) == {
        "a": 7.0,
        "b": "7",
        "c": True,
        "d": "007",
        "e": str(2**70),
        "f": '5" nail',
    }
    with pytest.raises(stoker.DataError, match="line 32, field 'b'.*int64.*'x'"):
        list(stoker.stream(path, ["b"]))


@pytest.mark.parametrize(
    ("content", "words", "options", "last"),
    [
        ("a;b\n1,234;2\n", "decimal=", {"decimal": ","}, {"a": 1.234, "b": 2}),
        ("a;b\n1.234;2\n", "decimal=", {"decimal": ","}, {"a": 1234, "b": 2}),
        ("a;b\n1,2;0.5\n", "decimal=", {"decimal": "."}, {"a": "1,2", "b": 0.5}),
        ("0,1\n5,9\n", "header=", {"header": True}, {"0": 5, "1": 9}),
        ("a,a\n1,2\n", "names=", {"names": ["x", "y"], "header": True}, {"x": 1, "y": 2}),
        ("a,b\n1,2\n3,4\n5\n", "line 4.*2 cells", None, None),
        ('a,b\n1,2\n3,4\n5,"6\n7,8\n', "line 4.*quote", None, None),
    ],
)
def test_ambiguous_or_broken_csv_names_the_cause(tmp_path, content, words, options, last):
    (path := tmp_path / "a.csv").write_text(content)
    with pytest.raises(stoker.DataError, match=f"a.csv.*{words}"):
        stoker.open(path)
    assert options is None or read_all(path, **options)[-1] == last


@pytest.mark.parametrize("cell", ["#DIV/0!", "$3", "(7.5)"])
def test_a_column_of_numbers_that_stays_text_says_why(tmp_path, caplog, cell):
    (path := tmp_path / "a.csv").write_text(
        f"day,price\n2020-01-02,1.5\n2020-01-03,{cell}\n2020-01-04,2\n"
    )
    assert stoker.open(path)["price"][1] == stoker.open(path, text=["price"])["price"][1] == cell
    assert len(caplog.records) == 1 and "line 3, field 'price'" in caplog.text


@pytest.mark.parametrize(
    ("content", "last"),
    [
        ("a;b\n10.100.100.100;1.234,5\n", {"a": "10.100.100.100", "b": 1234.5}),
        ("a,b\n1,2\n,\n3,4\n", {"a": 3, "b": 4}),
        ("1.0e+00 2.5\n3.5 4\n", {"f0": 3.5, "f1": 4}),
        ("0.5,?\n1.5,x\n2.5,y\n", {"f0": 2.5, "f1": "y"}),
        ("a,b,\n" + "1,2,\n" * 100_000 + "3,4,5\n", {"a": 3, "b": 4, "f2": 5}),
    ],
    ids=range(5),
)
def test_csv_that_could_be_misread(tmp_path, memory, content, last):
    (path := tmp_path / "a.csv").write_text(content)
    assert plain(stoker.open(path)[-1]) == last


def test_csv_without_a_header(tmp_path):
    (path := tmp_path / "a.csv").write_text("7,cat,0.5\n3,dog,1\n")
    assert read_all(path) == [{"f0": 7, "f1": "cat", "f2": 0.5}, {"f0": 3, "f1": "dog", "f2": 1.0}]


def test_parquet(tmp_path, memory):
    count = range(30)
    columns = {
        "i": pa.array(count, pa.int16()),
        "gaps": [n if n < 29 else None for n in count],
        "big": [2**60 + n if n else None for n in count],
        "flag": [n % 2 == 0 if n else None for n in count],
        "text": pa.array([str(n) if n != 3 else None for n in count]).dictionary_encode(),
        "blob": [bytes(n) for n in count],
        "fixed": pa.array([[n, n] for n in count], pa.list_(pa.float32(), 2)),
        "even": [[n, 1] for n in count],
        "runs": [list(range(n % 4)) for n in count],
        "words": [["a"] * (n % 3) for n in count],
        "record": [{"n": n} for n in count],
    }
    pq.write_table(whole := pa.table(columns), path := tmp_path / "a.parquet", row_group_size=7)
    assert agrees(read_all(path), whole.to_pylist())
    shown = {
        name: str(field)
        for name, field in stoker.open(
            path, ["i", "gaps", "fixed", "even", "runs", "record/n"]
        ).fields.items()
    }
    assert list(shown.values()) == [
        "int16",
        "float64",
        "float32[2]",
        "int64[2]",
        "int64[?]",
        "int64",
    ]
    assert sorted(ids(stoker.DataLoader(stoker.open(path), 4, True))) == list(count)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(stoker.DataError, match="a.parquet.*truncated"):
        stoker.open(path)


@pytest.mark.parametrize("values", [[1, 2], [True, False], [0.5, 1.5], ["a", "b"], [[1], [2, 3]]])
def test_a_parquet_column_of_the_null_type_is_missing_values(tmp_path, values):
    pq.write_table(pa.table({"x": values}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"x": pa.nulls(2)}), tmp_path / "b.parquet")
    assert agrees(read_all(tmp_path), [{"x": value} for value in [*values, None, None]])


@given(
    st.lists(st.lists(st.text("abé\0", max_size=3), max_size=5), min_size=1, max_size=9),
    st.sampled_from([None, 1, 3]),
)
def test_lookup_and_pad_equal_plain_python(tmp_path_factory, rows, length):
    rows.append(["a"])
    (path := tmp_path_factory.mktemp("words") / "a.jsonl").write_text(
        lines({"w": row} for row in rows)
    )
    vocab, width = {"a": 5, "": 6, "é": 7, "ab": 8, "a\0": 9}, length or max(map(len, rows))
    expected = torch.tensor(
        [([vocab.get(word, 1) for word in row] + [-1] * width)[:width] for row in rows]
    )
    for source in (stoker.open(path), stoker.open({"w": rows}), stoker.stream(path)):
        [batch] = stoker.DataLoader(
            source.lookup("w", vocab, unknown=1).pad("w", length, -1, "mask"), 99
        )
        same(batch, {"w": expected, "mask": expected != -1})


@given(st.lists(st.text("ab\0", max_size=3), unique=True, min_size=2), st.integers(0, 40))
def test_lookup_tells_long_words_apart(endings, length):
    words = ["x" * length + ending for ending in endings]
    found = stoker.open({"w": words}).lookup("w", words[1:], unknown=-1)["w"][:]
    assert found.tolist() == list(range(-1, len(words) - 1))


def test_lookup_names_an_unknown_word(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(
        lines([{"w": ["a"], "y": "cat"}, {"w": ["a", "zz"], "y": "dog"}])
    )
    same(stoker.open(path).lookup("y", ["dog", "cat"])["y"][:], np.array([1, 0]))
    with pytest.raises(stoker.DataError, match="a.jsonl, row 1, field 'w': 'zz'.*unknown="):
        stoker.open(path).lookup("w", ["a"])[:]
    with pytest.raises(stoker.DataError, match="lookup"):
        stoker.open(path).pad("w")


@pytest.mark.parametrize(
    "encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("ascii_rows", [0, 300_000])
def test_the_encoding_is_found_however_late_it_shows(tmp_path, encoding, ascii_rows):
    text = "name,n\n" + "Ann,1\n" * ascii_rows + "São Paulo €,2\nBrasília,3\n"
    (path := tmp_path / "a.csv").write_bytes(text.encode(encoding))
    assert stoker.open(path)["name"][-2:].tolist() == ["São Paulo €", "Brasília"]


def test_a_late_damaged_byte_in_utf8_is_an_error_and_not_another_encoding(tmp_path):
    text = "name,n\n" + "Zoë,1\n" * 10_000
    (path := tmp_path / "a.csv").write_bytes(text.encode() + b"B\xffb,3\n")
    with pytest.raises(stoker.DataError, match="line 10002.*not UTF-8"):
        stoker.open(path)


@pytest.mark.parametrize("missing", ["NA", "#NA", "1.#IND", "NULL"])
def test_no_spelling_of_missing_hides_the_decimal_mark(tmp_path, missing):
    (path := tmp_path / "a.csv").write_text(f"a;b\n{missing};{missing}\n1;2,5\n2;3,5\n")
    assert stoker.open(path)["b"][1:].tolist() == [2.5, 3.5]
    path.write_text(f"a;b\n1;{missing}\n1;2.500\n2;3.500\n")
    with pytest.raises(stoker.DataError, match="decimal="):
        stoker.open(path)


def test_a_stream_of_floats_with_missing_ones(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"a": {"b": 1.5}}\n{"a": {"b": null}}\n')
    same([row["a/b"] for row in stoker.stream(path, ["a/b"])], [1.5, math.nan])
