"""Categories, units, axes and coordinates, wherever files, tables or streams are joined."""

import pickle

import cftime
import datasets
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from tests.formats.helpers import FORMS, write_xarray
from tests.support import numbers, same

pytestmark = pytest.mark.filterwarnings("ignore:.*(Zarr|[cC]onsolidated)")


def chained(paths, fields, step=lambda table: table, **options):
    return stoker.concat([step(stoker.open(path, fields, **options)) for path in paths])


WAYS = [stoker.open, chained]
GRID = {"level": ["low", "mid", "top"], "lat": [-30.0, 0.1, 30.0, 60.0], "lon": [0, 90, 180, 270]}


def weather(seed=0, **coordinates):
    grid = GRID | coordinates
    values = numbers(2, *map(len, grid.values()), seed=seed)
    return xr.Dataset({"v": (("time", *grid), values)}, grid)


def write_all(folder, parts, form="nc"):
    return [write_xarray(data, folder / f"{number}.{form}") for number, data in enumerate(parts)]


def kinds(*names, **options):
    return stoker.open(
        pd.DataFrame({"kind": pd.Categorical(names, **options), "n": range(len(names))})
    )


def names_of(table, field="kind"):
    names = [*table.fields[field].names, None]
    return [names[int(code)] for code in np.ravel(table[field][:])]


@st.composite
def arrangements(draw):
    orders = {}
    for name, values in GRID.items():
        places = list(range(len(values)))
        orders[name] = draw(st.sampled_from([places, places[::-1]]) | st.permutations(places))
    return orders, draw(st.permutations(list(GRID)))


@settings(max_examples=25)
@given(arrangements(), st.sampled_from(FORMS), st.booleans())
def test_axes_and_coordinates_come_in_the_first_files_order(tmp_path_factory, moves, form, packs):
    first, second = weather(0), weather(1)
    stored = second.isel(moves[0]).transpose("time", *moves[1])
    stored["lat"] = stored["lat"].astype("f4")
    if packs:
        stored["v"].encoding = {"dtype": "i2", "_FillValue": -1}
    paths = write_all(tmp_path_factory.mktemp("grids"), [first, stored], form)
    whole = np.concatenate([first["v"], second["v"]])
    for way in WAYS:
        table = pickle.loads(pickle.dumps(way(paths, "v")))
        same(table["v"][[3, 0, 2]], whole[[3, 0, 2]])
        same(table["v"][:, 1:2, 1:3, [3, 0]], whole[:, 1:2, 1:3, [3, 0]])
        same(table.window({"v": [0, 1]})["v"][1], whole[2:])
        crops = table.crop("v", (2, 3), count=2).select(["v", "_origin"])[:]
        for row, (crop, (y, x)) in enumerate(zip(crops["v"], crops["_origin"], strict=True)):
            same(crop, whole[row // 2, :, y : y + 2, x : x + 3])


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_mixture_is_in_line_on_workers(tmp_path, context):
    paths = write_all(tmp_path, [weather(), weather().sortby("lat", ascending=False)])
    mixed = stoker.mix([stoker.open(path, ["v"]) for path in paths], [1, 1]).map(dict)
    loader = stoker.DataLoader(
        mixed.select(["v", "_row"]), 4, num_workers=1, multiprocessing_context=context
    )
    [batch] = loader
    same(batch["v"].numpy(), weather()["v"].values[batch["_row"]])


@pytest.mark.parametrize(
    "step",
    [
        lambda table: table.cast({"v": "f8"}),
        lambda table: table.select({"v": ("v", (0, ..., slice(2)))}),
        lambda table: table.select({"v": ("v", (None, 0, ..., slice(2)))}),
        lambda table: table.subset([1]).cache(),
        lambda table: table.window({"v": [0, 1]}),
        lambda table: table.stack("v", ["v"]),
        lambda table: table.pad("v", 5),
    ],
)
def test_coordinates_survive_steps(tmp_path, step):
    paths = write_all(tmp_path, [weather(), weather().sortby("lat", ascending=False)])
    first, second = np.split(chained(paths, "v", step)["v"][:], 2)
    same(second, first)


def test_axes_are_checked_after_a_map_that_computes_item_by_item(tmp_path):
    paths = write_all(tmp_path, [weather(), weather().sortby("lat", ascending=False)])
    first, second = (stoker.open(path, "v") for path in paths)
    doubled = first.map(lambda row: {"w": 2 * row["v"]})
    with pytest.raises(stoker.DataError, match="coordinates differ in table 1.*ignore="):
        stoker.concat([doubled, second.select({"w": "v"})])
    with pytest.raises(stoker.DataError, match="coordinates differ"):
        second.join(doubled)
    flipped = second.map(lambda row: {"v": row["v"][:, ::-1]})
    both = stoker.open(paths[1], "v", ignore="lat").map(lambda row: {"w": 2 * row["v"][:, ::-1]})
    for table in (stoker.concat([first, flipped]), stoker.concat([doubled, both])):
        [values] = table[:].values()
        same(values[2:], values[:2])


def test_arrays_of_xarray_and_h5py_are_lined_up_too(tmp_path):
    parts = [weather(), weather().sortby("lat", ascending=False).transpose("time", "lon", ...)]
    handles = [h5py.File(path)["v"] for path in write_all(tmp_path, parts)]
    for sources in (parts, [{"v": handle} for handle in handles]):
        same(stoker.concat(map(stoker.open, sources))["v"][2:], parts[0]["v"].values)
    other = weather(lat=[1, 2, 3, 4])
    with pytest.raises(stoker.DataError, match="ignore"):
        stoker.concat(map(stoker.open, [weather(), other]))
    assert len(stoker.concat([stoker.open(weather()), stoker.open(other, ignore="lat")])) == 4


def test_crops_must_run_the_same_way(tmp_path):
    parts = [weather(), weather(lat=[1, 2, 3, 4]), weather(lat=[4, 3, 2, 1])]
    paths, crop = write_all(tmp_path, parts), lambda table: table.crop("v", (2, 2))
    assert len(chained(paths[:2], "v", crop)) == 4
    with pytest.raises(stoker.DataError, match="'lat'.*before any crop"):
        chained(paths[1:], "v", crop)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("form", FORMS)
def test_other_coordinates_are_refused(tmp_path, form, way):
    paths = write_all(tmp_path, [weather(), weather(lat=[-30, 0.1, 30, 50])], form)
    with pytest.raises(stoker.DataError, match=r"'lat' \(..., 50.0\).*ignore=\['lat'\]"):
        way(paths, "v")
    assert len(way(paths, "v", ignore=["lat"])) == 4
    assert len(chained(paths, {"v": ("v", (slice(None), slice(3)))})) == 4


def test_longitudes_from_either_meridian(tmp_path):
    other = weather().assign_coords(lon=[0, 90, -180, -90]).sortby("lon")
    first, second = np.split(stoker.open(write_all(tmp_path, [weather(), other]), "v")["v"][:], 2)
    same(second, first)


def test_stations_are_matched_by_an_auxiliary_coordinate(tmp_path):
    data = xr.Dataset({"v": (("time", "station"), [[1, 2]])}, {"id": ("station", [b"ab", b"cd"])})
    paths = write_all(tmp_path, [data, data.isel(station=[1, 0])])
    assert stoker.open(paths, "v")["v"][:].tolist() == [[1, 2], [1, 2]]


def test_rows_along_different_axes_are_refused(tmp_path):
    data = xr.Dataset({"v": (("time", "x"), numbers(2, 2))})
    paths = write_all(tmp_path, [data, data.transpose()])
    with pytest.raises(stoker.DataError, match="rows along 'x'.*rows="):
        stoker.open(paths)
    table = stoker.concat([stoker.open(path, rows=axis) for axis, path in enumerate(paths)])
    same(table["v"][2:], table["v"][:2])


@pytest.mark.parametrize("fields", [["v"], ["v", "lat"]])
def test_files_that_are_rows_may_be_tiles_but_face_one_way(tmp_path, fields):
    tiles = [
        xr.Dataset({"v": (("time", "lat"), [lat, lat])}, {"lat": lat, "time": [day, day + 1]})
        for day, lat in ((0, [1, 2]), (0, [2, 1]), (0, [1, 2]), (2, [5, 6]), (4, [8, 7]))
    ]
    table = stoker.open(write_all(tmp_path, tiles), fields, rows="file")
    expected = [[1, 2], [1, 2], [1, 2], [5, 6], [7, 8]]
    for _ in range(2):  # the second pass has learnt the files' layouts
        batch = table[:]
        assert batch["v"][:, 0].tolist() == expected
        assert "lat" not in fields or batch["lat"].tolist() == expected


def test_tiles_of_several_sizes_are_flipped_in_a_chain(tmp_path):
    tiles = [xr.Dataset({"v": ("y", y)}, {"y": y}) for y in ([1, 2], [2, 1], [4, 3, 2, 1])]
    first, *others = write_all(tmp_path, tiles)
    table = stoker.concat(stoker.open(paths, "v", rows="file") for paths in ([first], others))
    crops = table.crop("v", [2], stride=2)["v"][:]
    assert crops.tolist() == [[1, 2], [1, 2], [1, 2], [3, 4]]


def test_ragged_fields_may_have_other_coordinates(tmp_path):
    casts = [
        xr.Dataset({"v": (("cast", "depth"), [depths])}, {"depth": depths})
        for depths in ([1, 2], [9, 5, 3])
    ]
    table = stoker.open(write_all(tmp_path, casts), "v", ragged="v")
    assert [table[row]["v"].tolist() for row in range(2)] == [[1, 2], [3, 5, 9]]


def test_sequences_of_different_lengths_can_be_padded(tmp_path):
    runs = [xr.Dataset({"v": ("step", [7] * n)}, {"step": range(n)}) for n in (1, 3)]
    table = stoker.open(write_all(tmp_path, runs), "v", rows="file").pad("v", 3)
    assert table["v"][:].tolist() == [[7, 0, 0], [7, 7, 7]]


@pytest.mark.parametrize("form", FORMS)
def test_objects_in_a_bucket_are_lined_up(server, form):
    flipped = weather().sortby("lat", ascending=False)
    flipped["v"].encoding = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}
    write_all(server.folder, [weather(), flipped], form)
    table = stoker.open(f"{server.url}/*.{form}", "v", storage_options=server.options)
    same(table["v"][2:], table["v"][:2])
    same(table["v"][:2], weather()["v"].values.astype("f8"))


def test_coordinates_in_a_group_above(tmp_path):
    for number, lat in enumerate(([1, 2], [2, 1])):
        with netCDF4.Dataset(tmp_path / f"{number}.nc", "w") as file:
            file.createDimension("time", 1), file.createDimension("lat", 2)
            file.createVariable("lat", "i4", ["lat"])[:] = lat
            file.createVariable("/runs/a/v", "i4", ["time", "lat"])[:] = [lat]
    assert stoker.open(tmp_path, "v", group="runs/*")["v"][:].tolist() == [[1, 2]] * 2
    assert stoker.open(tmp_path, "runs/a/v")["runs/a/v"][:].tolist() == [[1, 2]] * 2


def test_dimension_scales_of_plain_hdf5(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, channels in (("a", ["Cz", "Fz"]), ("b", ["Fz", "Cz"])):
            file[f"{name}/eeg"], file[f"{name}/channel"] = [channels], channels
            file[f"{name}/channel"].make_scale()
            file[f"{name}/eeg"].dims[1].attach_scale(file[f"{name}/channel"])
    assert (
        stoker.open(tmp_path / "a.h5", "eeg", group="*")["eeg"][:].tolist() == [[b"Cz", b"Fz"]] * 2
    )


def test_a_disk_cache_follows_the_coordinates(tmp_path):
    paths = write_all(tmp_path, [weather(), weather()], "v3.zarr")
    before = stoker.open(paths, "v").cache(disk=True)["v"][2:]
    zarr.open_array(paths[1] / "lat")[:] = GRID["lat"][::-1]
    same(stoker.open(paths, "v").cache(disk=True)["v"][2:], before[:, :, ::-1])


def times(values, units, calendar="standard", **fields):
    attributes = {"units": units, "calendar": calendar}
    return xr.Dataset(
        {n: ("time", v) for n, v in fields.items()}, {"time": ("time", values, attributes)}
    )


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


def test_a_join_lines_up_the_axes_that_both_sides_have(tmp_path):
    flipped = weather().sortby("lat", ascending=False).assign_coords(lon=[1, 2, 3, 4])
    first, second = write_all(tmp_path, [weather(), flipped])
    joined = stoker.open(first, "v").join(stoker.open(second, {"w": "v"}))
    same(joined["w"][:], joined["v"][:])


@given(st.lists(st.lists(st.sampled_from([*"abcd", None]), min_size=1), min_size=1, max_size=4))
def test_one_name_has_one_code(lists):
    tables = [kinds(*names, categories=sorted(set(names) - {None})[::-1]) for names in lists]
    table = stoker.concat(tables)
    assert names_of(table) == [name for names in lists for name in names]
    same(table["kind"][: len(lists[0])], tables[0]["kind"][:])
    mixed = stoker.mix(tables, [1] * len(tables)).select(["kind", "n", "_source"])
    assert names_of(mixed) == [lists[row["_source"]][row["n"]] for row in mixed]


@pytest.mark.parametrize(
    "step",
    [
        lambda table: table.cast({"kind": "i1"}),
        lambda table: table.cast({"kind": "f4"}),
        lambda table: table.select({"other": "kind"}).select({"kind": "other"}),
        lambda table: table.filter(lambda row: True).cache(),
        lambda table: table.window({"kind": [0]}),
        lambda table: table.join({"more": [1, 2]}),
        lambda table: pickle.loads(pickle.dumps(table)),
    ],
)
def test_categories_survive_steps(step):
    table = stoker.concat([step(kinds("cat", "dog")), step(kinds("dog", "eel"))])
    assert names_of(table) == ["cat", "dog", "dog", "eel"]
    assert table.lookup("kind", ["eel", "dog", "cat"])["kind"][:].ravel().tolist() == [2, 1, 1, 0]


@pytest.mark.parametrize(
    "step",
    [
        lambda table: table.map(dict),
        lambda table: table.map(dict, batched=True),
        lambda table: table.map(lambda row: {"label": row["kind"]}),
        lambda table: table.stack("codes", ["kind"]),
    ],
)
def test_codes_that_cannot_be_renumbered_are_refused(step):
    tables = [kinds("cat", "dog"), kinds("dog", "eel")]
    with pytest.raises(stoker.DataError, match="categories.*(before .map|.stack afterwards)"):
        stoker.concat(map(step, tables))
    looked_up = (table.lookup("kind", ["cat", "dog", "eel"]) for table in tables)
    for table in (step(stoker.concat(tables)), stoker.concat(map(step, looked_up))):
        [name] = table.fields.keys() - {"n"}
        assert table[name][:].ravel().tolist() == [0, 1, 1, 2]


def test_what_a_map_computes_from_codes_has_no_names():
    is_dog = kinds("cat", "dog").map(lambda row: {"y": int(row["kind"] == 1)})
    assert is_dog.fields["y"].names is None
    merged = kinds("cat", "dog", "eel").map(lambda row: {"kind": min(row["kind"], 1)})
    assert merged.fields["kind"].names is None


def test_streams_share_their_categories_in_a_mixture(tmp_path):
    streams = []
    for number, names in enumerate((["cat", "dog"], ["eel", "cat"])):
        features = {"kind": datasets.ClassLabel(names=names), "text": datasets.Value("string")}
        rows = datasets.Dataset.from_dict(
            {"kind": [0, 1], "text": names}, datasets.Features(features)
        )
        rows.to_parquet(path := tmp_path / f"{number}.parquet")
        streams.append(stoker.stream(path).shuffle(2))
    mixed = stoker.mix(streams, [1, 1])
    names = mixed.fields["kind"].names
    assert names == ["cat", "dog", "eel"]
    assert sorted((names[row["kind"]], row["text"]) for row in mixed) == [
        (name, name) for name in ("cat", "cat", "dog", "eel")
    ]


def test_packed_documents_keep_their_categories():
    tags = [datasets.Features({"tags": [datasets.ClassLabel(names=list(n))]}) for n in ("ab", "ba")]
    tables = (stoker.open(datasets.Dataset.from_dict({"tags": [[0, 1]]}, each)) for each in tags)
    table = stoker.concat(each.pack("tags", 3, value=-100) for each in tables)
    assert table["tags"][:].tolist() == [[0, 1, -100], [1, 0, -100]]


def test_a_table_that_says_nothing_takes_on_the_meaning(tmp_path):
    [path] = write_all(tmp_path, [times([1], "days since 2020-01-01")])
    table = stoker.concat([stoker.open({"time": [0]}), stoker.open(path)])
    assert table.fields["time"].units == "days since 2020-01-01"


def test_codes_are_not_chained_to_plain_numbers():
    with pytest.raises(stoker.DataError, match="table 1 has plain int64.*lookup"):
        stoker.concat([kinds("cat"), stoker.open({"kind": [0], "n": [0]})])


def test_chaining_in_a_loop_does_not_nest():
    table = kinds("0")
    for number in range(1, 400):
        table = stoker.concat([table, kinds(str(number))])
    assert names_of(table) == list(map(str, range(400)))
    assert max(len(list(step.walk())) for step in table._step.inputs) <= 2


@pytest.mark.parametrize("way", WAYS)
def test_enumerated_types_and_flags_are_categories(tmp_path, way):
    for number, codes in enumerate(({"sea": 1, "ice": 2}, {"ice": 1, "land": 4})):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file.create_dataset("enum", data=[*codes.values()], dtype=h5py.enum_dtype(codes, "u1"))
            file["enum"].attrs["_FillValue"] = 9
            file["flag"] = [*codes.values()]
            file["flag"].attrs.update(flag_values=[*codes.values()], flag_meanings=" ".join(codes))
    table = way(sorted(tmp_path.iterdir()), ["enum", "flag"], unpack=True)
    assert names_of(table, "enum") == names_of(table, "flag") == ["sea", "ice", "ice", "land"]
    assert table["enum"][:2].tolist() == [1, 2]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", ["u1", "u2", "i1", "f4"])
def test_a_mark_for_no_data_stays_when_flags_are_renumbered(tmp_path, way, dtype):
    for name, meanings in {"a": "sea land", "b": "land sea"}.items():
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file["cover"] = np.array([0, 1, 100], dtype)
            file["cover"].attrs.update(flag_values=[0, 1], flag_meanings=meanings)
    table = way(sorted(tmp_path.iterdir()), "cover")
    same(codes := table["cover"][:], np.array([0, 1, 100, 1, 0, 100], dtype))
    assert table.fields["cover"].places_in_names(codes).tolist() == [0, 1, -1, 1, 0, -1]


@pytest.mark.parametrize("rows", [0, "file"])
def test_ints_are_not_rounded_because_their_file_is_flipped(tmp_path, rows):
    large = (weather().astype("i8") + 2**60 + 1).sortby("lat", ascending=False)
    paths = write_all(tmp_path, [weather().astype("f8"), large])
    with pytest.raises(stoker.DataError, match="expected float64.*found int64"):
        stoker.open(paths, "v", rows=rows)["v"][:]
