"""CSV files as people save them."""

import gzip
import math

import pytest

import stoker
from tests.formats.helpers import (
    plain,
    read_all,
)
from tests.support import same


@pytest.mark.parametrize(
    "text",
    [
        " 0.01  18.0   2\n 0.02   0.0   7\n10.03   0.0  17\n",
        "0.01 18.0 2\r\n0.02  0.0 7\r\n\r\n10.03 \t0.0 17  ",
        "# houses\n0.01  18.0  2\n0.02  0.0  7\n# more\n10.03  0.0  17\n",
        "a b c\n0.01 18.0 2\n0.02 0.0 7\n10.03 0.0 17\n",
        '0.01  18.0  2\t"a b"\n0.02  0.0  7\t"c"\n10.03  0.0  17\t"d  e"\n',
    ],
)
def test_columns_aligned_with_white_space(tmp_path, text):
    (path := tmp_path / "a.data").write_bytes(text.encode())
    for options in ({}, {"delimiter": r"\s+"}):
        columns = [c.tolist() for c in stoker.open(path, format="csv", **options)[:].values()]
        assert columns[:3] == [[0.01, 0.02, 10.03], [18, 0, 0], [2, 7, 17]]
        assert columns[3:] in ([], [["a b", "c", "d  e"]])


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


def test_csv_types_and_missing_values(tmp_path, memory, small_chunks):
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


@pytest.mark.parametrize("missing", ["NA", "#NA", "1.#IND", "NULL"])
def test_no_spelling_of_missing_hides_the_decimal_mark(tmp_path, missing):
    (path := tmp_path / "a.csv").write_text(f"a;b\n{missing};{missing}\n1;2,5\n2;3,5\n")
    assert stoker.open(path)["b"][1:].tolist() == [2.5, 3.5]
    path.write_text(f"a;b\n1;{missing}\n1;2.500\n2;3.500\n")
    with pytest.raises(stoker.DataError, match="decimal="):
        stoker.open(path)
