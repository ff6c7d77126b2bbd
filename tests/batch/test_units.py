"""Units and times, wherever files, tables or streams are joined."""

import cftime
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import stoker
from tests.batch.helpers import WAYS, times, write_all
from tests.support import same

pytestmark = pytest.mark.filterwarnings("ignore:.*(Zarr|[cC]onsolidated)")


CLOCKS = st.tuples(
    st.sampled_from(["days", "hours", "minutes", "seconds"]),
    st.sampled_from(["1500-3-1", "1970-01-01", "2020-02-28 06:30:00", "2021-01-01T00:00:00+02:00"]),
).map(" since ".join)


@given(
    st.lists(CLOCKS, min_size=2, max_size=3),
    st.sampled_from(["standard", "proleptic_gregorian", "julian", "noleap", "all_leap", "360_day"]),
    st.sampled_from(["i4", "i8", "f4"]),
)
def test_times_are_the_dates_that_cftime_gives(tmp_path_factory, clocks, calendar, dtype):
    values = np.array([0, 7], dtype)
    paths = write_all(
        tmp_path_factory.mktemp("times"), [times(values, c, calendar) for c in clocks]
    )
    dates = np.concatenate([cftime.num2date(values, clock, calendar) for clock in clocks])
    for way in WAYS:
        table = way(paths, "time")
        expected = cftime.date2num(dates, table.fields["time"].units, calendar)
        np.testing.assert_allclose(table["time"][:], expected, rtol=1e-14, atol=1e-9)
        assert table["time"].dtype.kind == values.dtype.kind


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("clock", ["hours since 2000-01-02", "days since 2000-01-01 00:00"])
def test_whole_times_beside_floats_become_floats(tmp_path, way, clock):
    whole = np.array([6, np.iinfo(np.int64).min])  # as xarray stores a missing time
    parts = [times([0.5], "days since 2000-01-01"), times(whole, clock)]
    paths = write_all(tmp_path, [*parts, times([0], "days since 2000-01-03")])
    same(way(paths, "time")["time"][:], np.array([0.5, 1.25 if "hours" in clock else 6, np.nan, 2]))


@pytest.mark.parametrize("way", WAYS)
def test_unsigned_times_are_not_rounded(tmp_path, way):
    clocks = [f"nanoseconds since {year}-01-01" for year in (1970, 2020)]
    paths = write_all(tmp_path, [times(np.array([1], "u8"), clock) for clock in clocks])
    assert way(paths, "time")["time"][:].tolist() == [1, pd.Timestamp("2020").value + 1]


def test_bounds_and_files_that_are_rows_follow_the_first_clock(tmp_path):
    parts = [times([0], f"days since 2020-01-{day}") for day in ("01", "03", "03 12:00")]
    for data in parts:
        data["time"].attrs["bounds"] = "edges"
        data["edges"] = ("time", "side"), [[0, 1]]
    paths = write_all(tmp_path, parts)
    assert stoker.open(paths[:2], "edges")["edges"][:].tolist() == [[0, 1], [2, 3]]
    by_file = stoker.open(paths, "time", rows="file")
    assert by_file["time"][:2].tolist() == [[0], [2]]
    with pytest.raises(stoker.DataError, match="2.nc.*no whole numbers.*ignore"):
        by_file[2]
    assert stoker.open(paths, "time", rows="file", ignore="units")["time"][:].tolist() == [[0]] * 3


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("first", "second", "agree"),
    [
        ({"units": "m/s"}, {"units": "m s**-1"}, True),
        ({"units": "K"}, {"units": "degK"}, True),
        ({"units": "K"}, {}, True),
        ({"units": "K"}, {"units": "degC"}, False),
        ({"units": "mm"}, {"units": "Mm"}, False),
        ({"units": "months since 2000-1-1"}, {"units": "months since 2001-1-1"}, False),
        ({"units": "d since 2000-1-1"}, {"units": "d since 2000-1-1", "calendar": "noleap"}, False),
    ],
)
def test_units_must_agree_but_not_in_spelling(tmp_path, way, first, second, agree):
    paths = write_all(tmp_path, [xr.Dataset({"v": ("n", [1], each)}) for each in (first, second)])
    if not agree:
        with pytest.raises(stoker.DataError, match=r"has the units.*ignore=\['units'\]"):
            way(paths, "v")
    assert way(paths, "v", ignore=[] if agree else ["units"])["v"][:].tolist() == [1, 1]


def test_one_table_can_be_converted_in_map(tmp_path):
    parts = [xr.Dataset({"v": ("n", [v], {"units": u})}) for v, u in ((274.0, "K"), (1.0, "degC"))]
    kelvin, celsius = map(stoker.open, write_all(tmp_path, parts))
    table = stoker.concat([kelvin, celsius.map(lambda row: {"v": row["v"] + 273})])
    assert table["v"][:].tolist() == [274, 274]


def test_a_join_matches_times_by_their_dates(tmp_path):
    parts = [
        times([1, 2], "days since 2020-01-01", heat=[1, 2]),
        times([0, 24, 48], "hours since 2020-01-02", rain=[10, 20, 30]),
    ]
    heat, rain = map(stoker.open, write_all(tmp_path, parts))
    joined = heat.join(rain, on="time")
    assert joined["rain"][:].tolist() == [10, 20] and joined["time"][:].tolist() == [1, 2]
