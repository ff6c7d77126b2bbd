"""`cast`, against `astype`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from tests.support import same

INTS = ["i1", "u1", "i4", "i8", "u8"]


@given(st.sampled_from([*INTS, "f4", "f8"]), st.sampled_from(INTS), st.data())
def test_cast_is_astype_unless_a_value_does_not_fit(before, after, data):
    if before[0] == "f":
        values = st.floats(width=8 * int(before[1])) | st.sampled_from([-0.9, 127.5, 2.0**63])
    else:
        values = st.integers(int(np.iinfo(before).min), int(np.iinfo(before).max))
    array = np.array([0, data.draw(values)], before)
    table, value = stoker.open({"x": array}).cast({"x": after}), array[1].item()
    if np.isfinite(float(value)) and np.iinfo(after).min <= int(value) <= np.iinfo(after).max:
        same(table["x"][:], np.array([0, int(value)], after))
    else:
        with pytest.raises(stoker.DataError, match="row 1.*does not fit"):
            table[:]


def test_cast_of_lists_text_dates_and_floats():
    dates = np.array(["1970-01-03", "NaT"], "M8[D]")
    table = stoker.open({"r": [[1], [2, 300]], "t": ["1.5", "x"], "d": dates, "f": [1.0, 1e9]})
    cast = table.cast({("r", "d"): "u1", "t": float, "f": torch.float16})
    same(
        cast[0],
        {"r": np.array([1], "u1"), "t": np.float64(1.5), "d": np.uint8(2), "f": np.float16(1)},
    )
    for name in cast.fields:
        with pytest.raises(stoker.DataError, match=f"row 1, field '{name}'"):
            cast[name][:]
    assert next(iter(stoker.DataLoader(table.cast({"f": "bfloat16"}))))["f"].dtype == torch.bfloat16
