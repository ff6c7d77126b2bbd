"""Packed netCDF files and Zarr stores, against xarray and netCDF4."""

import pickle

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

import stoker
from tests.formats.helpers import FORMS, write_xarray
from tests.support import numbers, same

pytestmark = pytest.mark.filterwarnings("ignore:.*(Zarr|[cC]onsolidated|fill value|_FillValue)")


def by_xarray(path, **options):
    engine = "netcdf4" if path.suffix == ".nc" else "zarr"
    return xr.load_dataset(path, engine=engine, decode_times=False, **options)


@st.composite
def packings(draw):
    dtype = np.dtype(draw(st.sampled_from(["i1", "u1", "i2", "u2", "i4", "i8", "f4", "f8"])))
    attributes = {}
    for name, number in (("scale_factor", 0.1), ("add_offset", 273.15)):
        if kind := draw(st.sampled_from([None, np.float32, np.float64])):
            attributes[name] = kind(number)
    if draw(st.booleans()):
        attributes["_FillValue"] = np.array(draw(st.sampled_from([0, -1, 7]))).astype(dtype)[()]
    if draw(st.booleans()):
        attributes["missing_value"] = attributes.get("_FillValue", dtype.type(9))
    elif dtype.kind == "i" and dtype.itemsize < 4 and draw(st.booleans()):
        attributes["_Unsigned"] = "true"
    return np.array([[0, -1, 7], [9, -100, 100]]).astype(dtype), attributes


@given(packings(), st.sampled_from(FORMS))
def test_values_and_types_are_those_of_xarray(tmp_path_factory, packing, form):
    stored, attributes = packing
    data = xr.Dataset({"v": (("time", "x"), stored, attributes)})
    path = write_xarray(data, tmp_path_factory.mktemp("packed") / f"a.{form}")
    table, expected = stoker.open(path), by_xarray(path)["v"].values
    assert table.fields["v"].dtype == expected.dtype
    same(table["v"][:], expected)
    same(pickle.loads(pickle.dumps(table))["v"][::-1, 1:], expected[::-1, 1:])
    same(stoker.open(path, unpack=False)["v"][:], stored)


@pytest.mark.parametrize("form", FORMS)
def test_files_that_are_packed_in_different_ways_or_not_at_all(tmp_path, form):
    encodings = [
        {"dtype": "i2", "scale_factor": 0.5, "add_offset": 10.0, "_FillValue": -99},
        {"dtype": "u1", "scale_factor": np.float32(0.25), "_FillValue": 255},
        {"dtype": "f4", "_FillValue": 1e20},
        {},
    ]
    values = np.array([[1.5, np.nan], [0, 4]], "f4")
    for number, encoding in enumerate(encodings):
        data = xr.Dataset({"v": (("time", "x"), values), "wet": ("time", [True, False])})
        data["v"].encoding = encoding
        write_xarray(
            data.assign(gain=xr.Variable((), 2.5, None, encoding)), tmp_path / f"{number}.{form}"
        )
    paths = sorted(tmp_path.iterdir())
    table = stoker.open(paths, ["v", "wet", "gain"])
    same(table["v"][:], np.tile(values, (4, 1)).astype("f8"))
    same(table["wet"][:2], np.array([True, False]))
    assert table["gain"][:].tolist() == [2.5] * 8
    same(stoker.open(paths, "v", rows="file")["v"][:], np.stack([values] * 4).astype("f8"))


def test_an_array_of_a_store_is_unpacked_and_lined_up_by_itself(tmp_path):
    for name, lat in (("a", [1, 2]), ("b", [2, 1])):
        data = xr.Dataset({"v": (("time", "lat"), [lat], {"scale_factor": 0.5})}, {"lat": lat})
        write_xarray(data, tmp_path / f"{name}.zarr")
    table = stoker.open([tmp_path / "a.zarr/v", tmp_path / "b.zarr/v"])
    assert table["data"][:].tolist() == [[0.5, 1], [0.5, 1]]


@pytest.mark.parametrize("version", [2, 3])
def test_the_value_of_unwritten_chunks_is_no_mark_in_plain_zarr(tmp_path, version):
    store = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=version)
    store.create_array("v", data=np.arange(3), fill_value=0)
    time = store.create_array("time", data=np.arange(3), fill_value=0)
    time.attrs["_ARRAY_DIMENSIONS"] = ["time"]
    same(stoker.open(tmp_path / "a.zarr")[:], {"time": np.arange(3), "v": np.arange(3)})


def test_plain_hdf5_keeps_the_values_of_h5py_while_they_agree(tmp_path):
    for name, scale in (("a", 0.5), ("b", 0.5), ("c", 2.0)):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file["v"] = np.array([4, -1], "i2")
            file["v"].attrs.update({"scale_factor": scale, "_FillValue": -1})
    same(stoker.open(str(tmp_path / "[ab].h5"))["v"][:], np.array([4, -1, 4, -1], "i2"))
    with pytest.raises(stoker.DataError, match="c.h5 has scale_factor 2.0.*unpack=True"):
        stoker.open(tmp_path)
    with pytest.raises(stoker.DataError, match="table 2 has scale_factor 2.0"):
        stoker.concat([stoker.open(path) for path in sorted(tmp_path.iterdir())])
    assert stoker.open(tmp_path, unpack=True)["v"][::2].tolist() == [2, 2, 8]
    assert stoker.open(tmp_path, unpack=False)["v"][::2].tolist() == [4, 4, 4]


def test_netcdf_is_told_by_its_contents_and_attributes_by_their_use(tmp_path):
    path = write_xarray(xr.Dataset({"v": ("time", [4], {"scale_factor": 0.5})}), tmp_path / "a.nc")
    path = path.rename(tmp_path / "a.h5")
    with h5py.File(path) as file:
        assert stoker.open(path)[0]["v"] == stoker.open(file)[0]["v"] == 2
    assert stoker.open(path, ["v", "v@scale_factor"])[0] == {"v": 4, "v@scale_factor": 0.5}


def test_a_scale_that_is_no_number_is_refused(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("t", 1)
        file.createVariable("v", "i2", ("t",))[:] = [3]
        file["v"].setncattr("scale_factor", "0.5")
    with pytest.raises(stoker.DataError, match="a.nc, field 'v'.*unpack=False"):
        stoker.open(path)
    assert stoker.open(path, unpack=False)[0]["v"] == 3


@pytest.mark.parametrize("options", [{}, {"zlib": True, "chunksizes": (2, 3, 2)}])
@pytest.mark.parametrize("float_type", [np.float32, np.float64])
def test_each_netcdf_file_is_unpacked_by_its_own_scale(tmp_path, caplog, options, float_type):
    expected = []
    for year, (scale, offset) in enumerate([(0.002, 260), (0.004, 270)]):
        with netCDF4.Dataset(tmp_path / f"{year}.nc", "w") as file:
            for name, size in zip("tyx", (5, 3, 4), strict=True):
                file.createDimension(name, size)
            variable = file.createVariable("t2m", "i2", ("t", "y", "x"), fill_value=-999, **options)
            variable.scale_factor, variable.add_offset = float_type(scale), float_type(offset)
            variable[:] = np.ma.masked_less(250 + numbers(5, 3, 4, seed=year) / 3, 255)
            expected.append(variable[:].filled(np.nan))
    table, whole = stoker.open(tmp_path, "t2m"), np.concatenate(expected)
    assert np.isnan(whole).any() and not caplog.text
    same(table["t2m"][[9, 0, 5], 1:, 2], whole[[9, 0, 5], 1:, 2])
    same(table.window({"t2m": [0, 1]})["t2m"][4], whole[5:7])
    same(stoker.open(tmp_path, "t2m", rows="file")["t2m"][:], np.stack(expected))
    assert stoker.open(tmp_path, "t2m", unpack=False)["t2m"].dtype == "i2"


def test_unsigned_bytes_without_a_scale(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("t", 2)
        variable = file.createVariable("v", "i1", ("t",))
        variable._Unsigned = "true"
        variable[:] = np.array([200, 3], "u1")
    assert stoker.open(path, "v")["v"][:].tolist() == [200, 3]


@pytest.mark.parametrize("size", [3, None])
def test_a_dimension_without_a_variable_is_no_field(tmp_path, size):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("time", size)
        file.createVariable("v", "i2", ("time",))[:] = [1, 2, 3]
    same(stoker.open(path)[:], {"v": np.array([1, 2, 3], "i2")})
