"""CSV against `csv` and pandas."""

import csv
import io

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from tests.support import same

CELLS = st.text("ab 1,;|\t\"\n'é", max_size=6)


def cells(source):
    return [list(row.values()) for row in source]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.csv"


@given(
    st.lists(st.lists(CELLS, min_size=2, max_size=2), min_size=1, max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from(['"', "'"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["1GB", 0]),
)
def test_what_csv_writes_is_read_back(tmp_path_factory, rows, delimiter, quote, quoting, memory):
    stoker.configure(memory=memory)
    rows, path = (
        [[f"k{n}", *row] for n, row in enumerate(rows)],
        tmp_path_factory.mktemp("t") / "a.csv",
    )
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=delimiter, quotechar=quote, quoting=quoting)
        writer.writerows([["key", "x", "y"], *rows])
    options = {"delimiter": delimiter, "quote": quote, "text": ["x", "y"]}
    assert cells(stoker.open(path, **options)) == cells(stoker.stream(path, **options)) == rows


@given(st.lists(st.text('ab" ', max_size=5), min_size=1, max_size=8), st.sampled_from("\t,"))
def test_unquoted_files_lose_no_row_in_silence(tmp_path_factory, sentences, delimiter):
    rows = [[f"{n}.mp3", text, "en"] for n, text in enumerate(sentences)]
    path = tmp_path_factory.mktemp("t") / "a.csv"
    path.write_text("".join(delimiter.join(row) + "\n" for row in [["path", "x", "lang"], *rows]))
    assert cells(stoker.open(path, quote=None, text="x")) == rows
    try:
        assert len(stoker.open(path, text="x")) == len(rows)
    except stoker.DataError as error:
        assert "quote=None" in str(error)


@given(
    st.data(), st.sampled_from([(",", "."), (";", ","), ("\t", ".")]), st.sampled_from(["1GB", 0])
)
def test_frames_equal_read_csv(tmp_path_factory, data, marks, memory):
    stoker.configure(memory=memory)
    count, path = data.draw(st.integers(1, 9)), tmp_path_factory.mktemp("t") / "a.csv"
    kinds = {
        "i": st.integers(-(2**63), 2**63 - 1),
        "f": st.floats(allow_nan=False) | st.just(np.nan),
        "b": st.booleans(),
        "t": st.text('xy,;"', min_size=1, max_size=4),
    }
    lists = {name: st.lists(kind, min_size=count, max_size=count) for name, kind in kinds.items()}
    frame = pandas.DataFrame(data.draw(st.fixed_dictionaries(lists)) | {"half": 0.5})
    dialect = {"sep": marks[0], "decimal": marks[1]}
    frame.to_csv(path, index=False, **dialect)
    expected = pandas.read_csv(path, float_precision="round_trip", **dialect)
    same(stoker.open(path)[:], {name: column.to_numpy() for name, column in expected.items()})


def test_quotes_that_join_rows_of_a_tsv_are_an_error_however_late(path):
    path.write_text("n\tx\n" + "1\tplain\n" * 90_000 + '2\t"Wait\n3\tfor me."\n', newline="")
    for read in (stoker.open, lambda path: list(stoker.stream(path))):
        with pytest.raises(stoker.DataError, match="line 90002.*joins 2 lines.*quote=None"):
            read(path)
    assert stoker.open(path, quote=None)["x"][-2:].tolist() == ['"Wait', 'for me."']
    assert stoker.open(path, quote='"')["x"][-1] == "Wait\n3\tfor me."


@pytest.mark.parametrize(
    "content",
    [
        "image,mask\n000.jpg,000.png\n001.jpg,001.png\n",
        "text,label\nWhat a bore!,neg\nI loved it.,pos\n",
        '"n"\t"x"\n1\t"a ""b"""\n2\t"two\nlines"\n',
        'n,x\n1,"Well,\nyes"\n2,"No, never"\n',
        "a;b\n1,5;2,5\n",
    ],
)
def test_a_plain_file_gets_no_notice(path, caplog, content):
    path.write_text(content, newline="")
    separator = next(mark for mark in "\t;," if mark in content)
    expected = pandas.read_csv(io.StringIO(content), sep=separator, decimal=".,"[separator == ";"])
    assert cells(stoker.open(path)) == expected.values.tolist() and not caplog.text


@pytest.mark.parametrize("memory", ["1GB", 0])
@pytest.mark.parametrize(("sure", "value"), [("0,5", 1.234), ("0.5", 1234), ("7", None)])
def test_a_late_decimal_mark_holds_for_the_whole_file(path, memory, sure, value):
    stoker.configure(memory=memory)
    filler = "".join(f"{n};{n % 9}\n" for n in range(90_000))
    path.write_text(f"id;kg\n{filler}0;1,234\n{filler}0;{sure}\n")
    for _ in range(2):  # the second time, from the cached index
        if value is None:
            with pytest.raises(stoker.DataError, match="1,234.*decimal="):
                stoker.open(path)
        else:  # with a point for decimals, the comma keeps the column as text
            assert stoker.open(path)["kg"][90_000] == (value if sure == "0,5" else "1,234")


@pytest.mark.parametrize(
    "columns", [{"y": [1, 2], "t": ["def f():\n\treturn 1", "x"]}, {"t": ["a, b", "c, d"]}]
)
def test_a_tsv_from_pandas(tmp_path, columns):
    pandas.DataFrame(columns).to_csv(path := tmp_path / "a.tsv", sep="\t", index=False)
    assert {name: values.tolist() for name, values in stoker.open(path)[:].items()} == columns
