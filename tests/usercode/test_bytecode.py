"""What the walker finds in bytecode is what the source says, in every version of Python."""

import math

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


def test_attributes_that_hold_the_argument_unchanged():
    def set_epoch(self, number):
        self.round = number
        self.seed = number + 1
        self.inner.other = number

    assert bytecode.attributes_set_to_argument(set_epoch.__code__) == ["round"]
