"""What the walker finds in bytecode is what the source says, in every version of Python."""

import math

import pytest

from stoker.usercode import bytecode
from stoker.usercode.bytecode import MISSING


def test_outer_loads_with_their_attributes_and_values():
    def function(rows):
        return [math.pi.real * scale * len(row.shape) * later for row in rows]

    scale = 2
    found = {
        (load.scope, load.name, *load.attributes): bytecode.value_of(load, function)
        for load in bytecode.outer_loads(function)
    }
    later = 3
    assert found == {
        ("global", "math", "pi", "real"): math,
        ("global", "len"): len,
        ("closure", "scale"): scale,
        ("closure", "later"): MISSING,
    }


def test_literals_are_those_that_saved_states_hold():
    def keep(row):
        return row["score"] >= 0.5 and any(len(word) < 300 for word in row["words"][1:])

    expected = {"'score'", "'>='", "0.5", "'<'", "300", "'words'", "1"}
    assert bytecode.literals_in(keep.__code__) == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return 7", [7]),
        ("'''A docstring.'''; return None", []),
        ("return 1 if r > 2**10 - 1 and not r < -1.5 else 0", [1, ">", 1023, "<", -1.5, 0]),
        ("return 0 < r <= 5", [0, "<", "<=", 5]),
        ("return r in ['a', 'b'] or r in {1, 2, 3} or r is None", []),
        ("return [x for x in r if x != 3], any(x == 4 for x in r)", ["!=", 3, "==", 4]),
        ("return r[1:5], r[::-1], r[:2, 0], r[8, 9]", [1, 5, -1, 2, 0]),
        ("return f'{r:.2f} m'", [".2f", " m"]),
        ("yield {'a': r}", ["a"]),
        ("yield {'a': r, 'b': 2}", [2]),
        ("yield {'a': 1 if r else r.x, 'b': [x for x in r if x], 'c': {'d': r, 'e': r}}", [1]),
        ("yield {'a' if r else 'b': r, 'c': r}", ["a", "b", "c"]),
        ("yield {'a' + r: r, 'b': r}", ["a", "b"]),
        ("yield {'a': r, 'b': r, **r, 'c': r}", ["c"]),
        ("return r(a=1), r(*r, b=2, c=3), r(*r, d=4)", [1, 2, 3, "d", 4]),
        ("a, b = 0, 'x'; r.a, r.b = 1, 2; a, b, c = r, 3, 4", [3, 4]),
        ("def g(a: int = 9) -> str: return 1", ["a", "return", 1]),
        ("def g() -> None: return 1", [1]),
        ("class A: a = 5", ["A", "f.<locals>.A", 5]),
    ],
)
def test_literals_are_those_of_python_311(body, expected):
    exec(f"def f(r):\n    {body}", names := {})
    assert bytecode.literals_in(names["f"].__code__) == set(map(repr, expected))


def test_attributes_that_hold_the_argument_unchanged():
    def set_epoch(self, number):
        self.round = number
        self.seed = number + 1
        self.inner.other = number

    assert bytecode.attributes_set_to_argument(set_epoch.__code__) == ["round"]
