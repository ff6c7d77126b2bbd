"""Sparse `.h5ad` files against anndata, and packed netCDF files against netCDF4."""

import anndata
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from support import numbers, same

import stoker


def cells(n=30, genes=400, kinds=("B", "T"), form=sparse.csr_matrix):
    counts = numbers(n, genes) * (numbers(n, genes, seed=1) < np.arange(n)[:, None] * 4)
    obs = pd.DataFrame(
        {
            "kind": pd.Categorical([None, *(kinds * n)[: n - 1]], categories=kinds),
            "depth": np.arange(n, dtype="f4"),
            "age": pd.array([None, *range(n - 1)], "Int32"),
        },
        index=pd.Index([f"cell{i}" for i in range(n)], dtype=object),
    )
    return anndata.AnnData(form(counts), obs, layers={"ints": form(counts.astype("i4"))})


@pytest.mark.parametrize("memory", ["1GB", "1"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_rows_are_dense_with_the_columns_of_obs(tmp_path, monkeypatch, compression, memory):
    monkeypatch.setenv("STOKER_MEMORY", memory)
    (data := cells()).write_h5ad(path := tmp_path / "a.h5ad", compression=compression)
    table, dense = stoker.open(path), data.X.toarray()
    assert list(table.fields) == ["X", "obs/kind", "obs/depth", "obs/age"]
    assert table.fields["obs/kind"].names == ["B", "T"]
    for batch in stoker.DataLoader(table.select([..., "_index"]), 7, True):
        rows = batch["_index"].numpy()
        same(batch["X"].numpy(), dense[rows])
        assert batch["obs/kind"].tolist() == data.obs["kind"].cat.codes.iloc[rows].tolist()
    same(table["obs/age"][:3], np.array([np.nan, 0, 1]))
    same(table["X"][:, [399, 5]], dense[:, [399, 5]])
    same(table.window({"X": [0, 1]})["X"][28], dense[28:])
    same(table.batch_axis("X", 1)[:5]["X"], dense[:5].T)
    named = stoker.open(path, {"x": "layers/ints", "y": "kind", "d": "depth"})
    same(named["x"][:], dense.astype("i4"))
    assert named[2]["y"] == 1 and named[2]["d"] == 2


@given(st.lists(st.integers(0, 300), min_size=1, max_size=6), st.sampled_from(["?", "u2", ">f8"]))
def test_rows_of_any_length_with_repeated_columns(tmp_path_factory, lengths, dtype):
    offsets, path = np.cumsum([0, *lengths]), tmp_path_factory.mktemp("h") / "a.h5"
    values, columns = numbers(offsets[-1], dtype=dtype), numbers(offsets[-1], dtype="i4", seed=1)
    with h5py.File(path, "w") as file:
        file.update({"m/data": values, "m/indices": columns, "m/indptr": offsets})
        file["m"].attrs.update({"encoding-type": "csr_matrix", "shape": (len(lengths), 100)})
    matrix = sparse.csr_matrix(
        (values.astype(dtype.lstrip(">")), columns, offsets), (len(lengths), 100)
    )
    same(stoker.open(path, "m")["m"][::-1], matrix.toarray()[::-1])


def test_several_files_share_categories_and_genes(tmp_path):
    cells(4).write_h5ad(tmp_path / "0.h5ad")
    (other := cells(4, kinds=("NK", "B"))).write_h5ad(tmp_path / "1.h5ad")
    table = stoker.open(tmp_path)
    assert table.fields["obs/kind"].names == ["B", "T", "NK"]
    assert table["obs/kind"][:].tolist() == [-1, 0, 1, 0, -1, 2, 0, 2]
    other[:, ::-1].copy().write_h5ad(tmp_path / "1.h5ad")
    same(stoker.open(tmp_path)["X"][4:], other.X.toarray())


def test_dense_csc_and_damaged_matrices(tmp_path):
    (data := cells(form=np.asarray)).write_h5ad(path := tmp_path / "a.h5ad")
    same(stoker.open(path)["X"][:], data.X)
    assert list(stoker.open(path, ["X", "obs/kind/codes"]).fields) == ["X", "obs/kind/codes"]
    cells(form=sparse.csc_matrix).write_h5ad(path)
    with pytest.raises(stoker.DataError, match=r"CSC.*tocsr"):
        stoker.open(path)
    cells().write_h5ad(path)
    with h5py.File(path, "a") as file:
        file["X/indices"][-1] = 400
    with pytest.raises(stoker.DataError, match="row 29.*beyond the 400 columns"):
        stoker.open(path)[29]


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
    table, whole = stoker.open(tmp_path, "t2m", unpack=True), np.concatenate(expected)
    assert np.isnan(whole).any() and not caplog.text
    same(table["t2m"][[9, 0, 5], 1:, 2], whole[[9, 0, 5], 1:, 2])
    same(table.window({"t2m": [0, 1]})["t2m"][4], whole[5:7])
    same(stoker.open(tmp_path, "t2m", rows="file", unpack=True)["t2m"][:], np.stack(expected))
    assert stoker.open(tmp_path, "t2m", unpack=False)["t2m"].dtype == "i2"


def test_unsigned_bytes_without_a_scale(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("t", 2)
        variable = file.createVariable("v", "i1", ("t",))
        variable._Unsigned = "true"
        variable[:] = np.array([200, 3], "u1")
    assert stoker.open(path, "v", unpack=True)["v"][:].tolist() == [200, 3]


def test_a_file_with_layers_alone_names_them(tmp_path):
    anndata.AnnData(layers={"counts": sparse.csr_matrix(numbers(5, 3))}).write_h5ad(
        path := tmp_path / "a.h5ad"
    )
    with pytest.raises(stoker.DataError, match="no X.*layers/counts"):
        stoker.open(path)


@pytest.mark.parametrize("size", [3, None])
def test_a_dimension_without_a_variable_is_no_field(tmp_path, size):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("time", size)
        file.createVariable("v", "i2", ("time",))[:] = [1, 2, 3]
    same(stoker.open(path)[:], {"v": np.array([1, 2, 3], "i2")})
