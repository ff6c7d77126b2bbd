"""The table of known calls names real objects, each once."""

import importlib
from collections import Counter
from contextlib import suppress

from stoker.usercode.known_calls import CALLS, PURE, READS, WRITES
from stoker.usercode.lookup import objects_of


def test_each_line_stands_for_something():
    for call in CALLS:
        if call.path[-1] == "encode_plus":  # which transformers has only before version 5
            continue
        with suppress(ModuleNotFoundError):  # optional, or of another version of Python
            importlib.import_module(call.module)
            assert list(objects_of([call])), call.name


def test_no_call_has_two_lines():
    assert max(Counter(call.name for call in CALLS).values()) == 1


def test_no_lifted_call_draws_or_is_unknown():
    assert {call.effect for call in CALLS if call.lifts} <= {PURE, WRITES, READS}
