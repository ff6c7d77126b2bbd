"""`join`, by position and by key."""

import numpy as np
import pandas as pd
import pytest

import stoker
from tests.support import counting, same


def test_join_drops_rows_without_a_partner():
    table, other = counting(5), stoker.open({"i": [4, 9, 1], "y": [40, 90, 10]})
    for partner in (other, {"y": {4: 40, 1: 10}}):
        joined = table.join(partner, on="i", missing="drop")[:]
        assert (joined["i"].tolist(), joined["y"].tolist()) == ([1, 4], [10, 40])
    with pytest.raises(stoker.DataError, match="missing='drop'"):
        table.join(other, on="i")
    with pytest.raises(stoker.DataError, match="nor any other"):
        table.join({"y": {"1": 10}}, on="i", missing="drop")


def test_joins_match_categories_by_name_and_dates_in_any_unit():
    days = np.array(["2020-01-01", "2020-01-02"], "M8[ns]")
    left = stoker.open(pd.DataFrame({"c": pd.Categorical(["a", "b"]), "d": days}))
    reverse = pd.Categorical(["b", "a"], categories=["b", "a"])
    for on, keys in (("c", reverse), ("c", ["b", "a"]), ("d", days[::-1].astype("M8[s]"))):
        right = stoker.open(pd.DataFrame({on: keys, "y": [2, 1]}))
        assert left.join(right, on=on)["y"][:].tolist() == [1, 2]
    for mapping in ({"b": 2, "a": 1}, {1: 2, 0: 1}):
        assert left.join({"y": mapping}, on="c")["y"][:].tolist() == [1, 2]


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_dates_join_a_series_or_a_dict_in_any_unit(unit):
    days = pd.date_range("2020-01-01", periods=3)
    table = stoker.open(pd.DataFrame({"day": days[::-1].as_unit(unit)}))
    for other in (pd.Series([1, 2, 3], days), dict(zip(days.date, [1, 2, 3], strict=True))):
        assert table.join({"y": other}, on="day")["y"][:].tolist() == [3, 2, 1]


def test_join(tmp_path):
    for number in (3, 12, 7):
        np.save(tmp_path / f"{number:03}.npy", np.full(2, number))
    table = stoker.open(tmp_path, rows="file")
    labels = {3: 30, 7: 70, 12: 120}
    sides = [
        {"y": labels},
        {"y": np.arange(13) * 10},
        {"y": lambda n: n * 10},
        stoker.open({"_stem": [12, 5, 3, 7], "y": [120, 50, 30, 70]}),
    ]
    for side in sides:
        same(table.join(side, on="_stem", key=int)["y"][:], np.array([30, 70, 120]))
    assert table.join({"name": ["a", "b", "c"]})[1]["name"] == "b"
    cases = {
        "007.npy.*no key 7": lambda: table.join({"y": {3: 0, 12: 0}}, on="_stem", key=int),
        "no key '003'.*like 3": lambda: table.join({"y": labels}, on="_stem"),
        "key 3 is repeated": lambda: table.join(
            {"id": [3, 3], "y": [0, 1]}, on=("_stem", "id"), key=int
        ),
        "2 rows to 3": lambda: table.join({"y": [1, 2]}),
        "both sides have data": lambda: table.join(table),
    }
    for pattern, attempt in cases.items():
        with pytest.raises(stoker.DataError, match=pattern):
            attempt()
