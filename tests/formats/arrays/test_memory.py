"""Dicts of arrays, tensors, lists and other libraries' arrays."""

import pickle

import anndata
import h5py
import netCDF4
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
import xarray
import zarr

import stoker
from tests.support import Counted, numbers, same


def test_bfloat16_under_pytorchs_loader():
    columns = {"x": torch.ones(4, 3, dtype=torch.bfloat16), "y": torch.arange(4).bfloat16()}
    for kind in (torch.utils.data.DataLoader, stoker.DataLoader):
        same(list(kind(torch.utils.data.ConcatDataset([stoker.open(columns)]), 4)), [columns])


def test_a_dict_of_all_kinds():
    x = numbers(8, 4)
    zarr, plain = Counted(x, (3, 2)), Counted(x, None)
    tensor = torch.arange(8).bfloat16()
    table = stoker.open(
        {
            "back": x[::-1, ::2],
            "zarr": zarr,
            "plain": plain,
            "tensor": tensor,
            "list": list(range(8)),
            "text": list("abcdefgh"),
            "runs": [[n] * n for n in range(8)],
        }
    )
    zarr.reads.clear()
    [batch] = stoker.DataLoader(table, batch_sampler=[[7, 2, 6]])
    rows, picked = [7, 2, 6], torch.from_numpy(x[[7, 2, 6]])
    same(
        batch,
        {
            "back": torch.from_numpy(x[::-1, ::2][rows]),
            "zarr": picked,
            "plain": picked,
            "tensor": tensor[rows],
            "list": torch.tensor(rows),
            "text": list("hcg"),
            "runs": [torch.full((n,), n) for n in rows],
        },
    )
    assert sorted(zarr.reads) == [(0, 0), (0, 2), (6, 0), (6, 2)]


def test_a_big_endian_array_survives_pickling():
    table = pickle.loads(pickle.dumps(stoker.open({"x": np.arange(3, dtype=">i4")})))
    assert table["x"][:].tolist() == [0, 1, 2]


MATRIX = np.arange(12.0).reshape(4, 3) % 5


ROWS = [3, 0, 0, 2]


def read(value):
    return stoker.open({"x": value})[ROWS]["x"]


@pytest.fixture
def netcdf(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", 4), file.createDimension("letter", 2)
        yield file


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "attributes",
    [
        {"scale_factor": 0.25},
        {"scale_factor": np.float32(0.5), "add_offset": np.float32(3)},
        {"missing_value": np.int16(7)},
        {"valid_max": np.int16(6), "scale_factor": 0.5},
        {"_Unsigned": "true"},
    ],
)
def test_netcdf_variables_are_unpacked_and_masked(netcdf, attributes, workers):
    variable = netcdf.createVariable("rain", "i2", ["time"])
    variable[:] = [1, 3, -2, 7]
    variable.setncatts(attributes)
    netcdf.sync()
    expected = np.ma.filled(variable[:].astype(float), np.nan)
    [batch] = stoker.DataLoader(stoker.open({"x": variable}), 4, num_workers=workers)
    np.testing.assert_array_equal(batch["x"].numpy(), expected)


def test_masks_become_nan_or_are_refused(netcdf):
    masked = np.ma.masked_equal(MATRIX, 0)
    for value in (masked, list(masked)):
        np.testing.assert_array_equal(read(value), masked.filled(np.nan)[ROWS])
    unwritten = netcdf.createVariable("count", "i2", ["time"])
    unwritten[0] = 5
    for value in (masked.astype(int), unwritten):
        with pytest.raises(stoker.DataError, match="'x'.*masked.*filled"):
            read(value)
        np.testing.assert_array_equal(read(value[:].filled(-1)), value[:].filled(-1)[ROWS])


@pytest.mark.parametrize("dtype", ["f4", "i8", "?"])
@pytest.mark.parametrize("kind", ["csr_matrix", "csc_matrix", "coo_array", "lil_matrix"])
def test_sparse_matrices_give_dense_rows(kind, dtype):
    found = read(getattr(scipy.sparse, kind)(MATRIX.astype(dtype)))
    np.testing.assert_array_equal(found, MATRIX.astype(dtype)[ROWS], strict=True)


def test_repeated_entries_of_a_sparse_matrix_add_up():
    matrix = scipy.sparse.csr_matrix(([1, 2, 3], [1, 1, 0], [0, 2, 2, 2, 3]), (4, 2))
    assert read(matrix).tolist() == matrix.toarray()[ROWS].tolist()


def test_a_backed_sparse_matrix(tmp_path):
    anndata.AnnData(scipy.sparse.csr_matrix(MATRIX)).write_h5ad(tmp_path / "a.h5ad")
    backed = anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")
    assert read(backed.X).tolist() == MATRIX[ROWS].tolist()
    backed.file.close()


def test_xarray_is_read_by_position_if_the_rows_lie_on_one_dimension():
    square = xarray.DataArray(MATRIX[:3], dims=["time", "lat"], coords={"time": [2, 0, 1]})
    dataset = xarray.Dataset({"a": square, "b": square.T})
    with pytest.raises(stoker.DataError, match="'b'.*along 'lat'.*Transpose"):
        stoker.open(dataset)
    batch = stoker.open(dataset.transpose("time", ...))[:]
    assert batch["a"].tolist() == batch["b"].tolist() == MATRIX[:3].tolist()


@pytest.mark.parametrize(
    "make",
    [
        pl.Series,
        pa.array,
        lambda x: pl.Series(x, dtype=pl.Categorical if isinstance(x[0], str) else pl.Int128),
        lambda x: pa.array(x).dictionary_encode(),
        lambda x: pd.Series(x, [3, 2, 1, 0], object if isinstance(x[0], str) else "Int64"),
    ],
)
@pytest.mark.parametrize("items", [["b", "a", None, "c"], [2**60 + 1, 0, None, -1], [4, 3, 2, 1]])
def test_single_columns_give_their_values(make, items):
    assert read(make(items)).tolist() == [items[row] for row in ROWS]


def test_a_frame_of_ints_and_floats_is_not_rounded():
    frame = pd.DataFrame({"id": [2**60 + 1] * 4, "score": 0.5})
    assert read(frame).tolist() == [[2**60 + 1, 0.5]] * 4


def test_what_cannot_be_sliced_is_named(netcdf):
    letters = netcdf.createVariable("name", "S1", ["time", "letter"])
    letters._Encoding = "ascii"
    letters[:] = np.array(["ab", "c", "d", "e"], "S2")
    sparse = torch.tensor(MATRIX).to_sparse()
    for value, remedy in ((letters, "NumPy array"), (sparse, "to_dense")):
        with pytest.raises(stoker.DataError, match=f"'x'.*{remedy}"):
            read(value)
    assert read(letters[:]).tolist() == ["e", "ab", "ab", "d"]
    assert read(sparse.to_dense()).tolist() == MATRIX[ROWS].tolist()


LIBRARIES = {
    "netCDF4": lambda data, path: data.to_netcdf(path) or netCDF4.Dataset(path),
    "h5py": lambda data, path: data.to_netcdf(path) or h5py.File(path),
    "zarr2": lambda data, path: data.to_zarr(path, zarr_format=2) and zarr.open(path),
    "zarr3": lambda data, path: data.to_zarr(path, consolidated=False) and zarr.open(path),
}


def heat(library, path, lat, units="K", **encoding):
    data = xarray.Dataset({"v": (("time", "lat"), [lat], {"units": units})}, {"lat": lat})
    data["v"].encoding = encoding
    return {"v": LIBRARIES[library](data, path)["v"]}


@pytest.mark.parametrize("library", LIBRARIES)
def test_open_arrays_keep_their_coordinates_and_units(tmp_path, library):
    first = stoker.open(heat(library, tmp_path / "a", [-30.0, 30.0]))
    flipped = stoker.open(heat(library, tmp_path / "b", [30.0, -30.0]))
    assert stoker.concat([first, flipped])["v"][:].tolist() == [[-30, 30]] * 2
    celsius = heat(library, tmp_path / "c", [-30.0, 30.0], "degC")
    with pytest.raises(stoker.DataError, match="degC.*ignore"):
        stoker.concat([first, stoker.open(celsius)])
    assert len(stoker.concat([first, stoker.open(celsius, ignore="units")])) == 2


@pytest.mark.parametrize("library", LIBRARIES)
def test_open_arrays_with_other_scales_are_joined_only_unpacked(tmp_path, library):
    packed = {"dtype": "i2", "_FillValue": -1}
    parts = [
        heat(library, tmp_path / str(scale), [1.0, 2.0], scale_factor=scale, **packed)
        for scale in (0.5, 0.25)
    ]
    if library != "netCDF4":  # which unpacks them itself
        with pytest.raises(stoker.DataError, match="unpack=True"):
            stoker.concat(map(stoker.open, parts))
    joined = stoker.concat([stoker.open(part, unpack=True) for part in parts])
    assert joined["v"][:].tolist() == [[1, 2]] * 2


def test_one_open_array_is_a_table_and_a_list_of_frames_is_explained():
    for array in (xarray.DataArray(MATRIX), zarr.array(MATRIX)):
        assert stoker.open(array)["data"][:].tolist() == MATRIX.tolist()
    with pytest.raises(TypeError, match="stoker.concat"):
        stoker.open([pd.DataFrame(MATRIX)] * 2)


def test_arrays_side_by_side_must_run_the_same_way():
    north = xarray.DataArray([[1, 2]], {"lat": [-30, 30]}, ("time", "lat"))
    south = north.sortby("lat", ascending=False)
    with pytest.raises(stoker.DataError, match="'lat' runs in another order.*join"):
        stoker.open({"a": north, "b": south})
    assert stoker.open({"a": north}).join(stoker.open({"b": south}))[0]["b"].tolist() == [1, 2]


def test_the_remedy_for_a_zarr_group_works():
    (group := zarr.group())["x"] = MATRIX
    with pytest.raises(TypeError, match=r"dict\(group.arrays\(\)\)"):
        stoker.open(group)
    assert stoker.open(dict(group.arrays()))["x"][:].tolist() == MATRIX.tolist()
