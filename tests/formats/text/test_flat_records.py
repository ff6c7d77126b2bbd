"""The parser of flat records gives the values of `json`, or leaves the records to others."""

import json
import random

import numpy as np
import pytest

import stoker
from stoker.errors import NoFastPath
from stoker.formats.text import flat_records, jsonl
from stoker.formats.text.records import Marks, Records, split

LETTERS = 'ab ,:[]{}"\\/\0\b\f\n\r\t\x1f\x7f\x80é\u07ff\u0800\ud7ff\ue000\uffff\U00010000\U0010ffff'
NOISE = [*(bytes([byte]) for byte in b' "\\,:[]{}-+.01eEuDx\t\0\x80\xc3\xff'), b"", b"\\ud800"]


def parse(lines, wanted=None):
    text = np.frombuffer(bytearray(b"\n".join(lines)), np.uint8)
    starts, ends, _ = split(text, Marks())
    found = flat_records.columns(Records(text, starts, ends, "a"), ends - 1, wanted)
    for column in found.values():
        column.validate(full=True)
        if jsonl._may_be_rounded(column):
            raise NoFastPath
    return {name: column.to_pylist() for name, column in found.items()}


def by_json(lines):
    rows = [json.loads(line.decode()) for line in lines]
    assert all(list(row) == list(rows[0]) for row in rows)
    return {name: [row[name] for row in rows] for name in rows[0]}


def random_lines(rng):
    leaves = [
        lambda: "".join(rng.choices(LETTERS + "c" * 40, k=rng.randrange(20))),
        lambda: rng.randrange(-(2**63), 2**63) >> rng.randrange(64),
        lambda: rng.choice(
            [rng.randrange(9), rng.uniform(-1, 1) * 10.0 ** rng.randrange(-320, 15)]
        ),
    ]
    columns = {key: (rng.choice(leaves), rng.random() < 0.5) for key in ("a", "é", "")}
    style = {"ensure_ascii": rng.random() < 0.5}
    style["separators"] = rng.choice([(",", ":"), (", ", ": "), (" , ", " : ")])
    lines = []
    for _ in range(rng.randrange(1, 4)):
        row = {
            key: [leaf() for _ in range(rng.randrange(3))] if is_list else leaf()
            for key, (leaf, is_list) in columns.items()
        }
        lines.append(json.dumps(row, **style).replace('"\\u00e9"', '"é"').encode())
    return lines


def test_flat_records_have_the_values_of_json():
    rng = random.Random(0)
    for _ in range(500):
        expected = by_json(lines := random_lines(rng))
        assert parse(lines) == expected
        assert parse(lines, ["é", "absent"]) == {"é": expected["é"]}


def test_damaged_records_are_refused_or_have_the_values_of_json():
    rng = random.Random(0)
    for _ in range(5000):
        lines = random_lines(rng)
        line = lines.pop()
        at = rng.randrange(1, len(line) - 1)
        lines.append(line[:at] + rng.choice(NOISE) + line[at + rng.randrange(2) :])
        rng.shuffle(lines)
        try:
            found = parse(lines)
        except NoFastPath:
            continue
        assert found == by_json(lines)


@pytest.mark.parametrize(
    "value",
    [
        *("01", "-", "+1", "1.", ".5", "1e", "1e+", "0x1", "1 2", "NaN", "null", "true", "{}"),
        *("[1,]", "[,]", "[1", "[[1]]", '[1, "a"]', '1, "a": 1', "1,", str(2**63)),
        *(
            r'"\ud800"',
            r'"\udc00\udc00"',
            r'"\ud800\u0041"',
            r'"\u12"',
            r'"\x"',
            '"\\',
            '"a',
            '"\t"',
        ),
    ],
)
def test_what_is_left_to_other_parsers(value):
    with pytest.raises(NoFastPath):
        parse([b'{"a": %s}' % value.encode()])


def test_the_densest_records_fit_the_buffers():
    for value in ([0] * 5000, [""] * 5000, "a" * 5000):
        lines = [json.dumps(dict.fromkeys("ab", value), separators=(",", ":")).encode()] * 9
        assert parse(lines) == by_json(lines)


@pytest.mark.parametrize("odd", [{"b": [1], "a": "x"}, {"a": "x", "b": [2.5]}, {"b": []}])
def test_a_record_that_differs_far_into_a_file(tmp_path, memory, small_chunks, odd):
    rows = [{"a": "2020-01-01", "b": [n] * (n % 3)} for n in range(300)]
    rows[200] = odd
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = stoker.open(path)[::-1]
    assert list(found["a"]) == [row.get("a") for row in rows[::-1]]
    assert [each.tolist() for each in found["b"]] == [row["b"] for row in rows[::-1]]
