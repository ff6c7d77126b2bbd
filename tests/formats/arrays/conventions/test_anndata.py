"""AnnData's files and stores, of all its versions, against anndata."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import stoker
from tests.formats.helpers import cells
from tests.support import numbers, same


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


def test_a_file_with_layers_alone_names_them(tmp_path):
    anndata.AnnData(layers={"counts": sparse.csr_matrix(numbers(5, 3))}).write_h5ad(
        path := tmp_path / "a.h5ad"
    )
    with pytest.raises(stoker.DataError, match="no X.*layers/counts"):
        stoker.open(path)


def with_genes(genes, form=np.asarray):
    """Each gene's counts follow from its name, whatever its place."""
    counts = np.outer([1, 2], [ord(gene) for gene in genes]).astype("f4")
    obs = pd.DataFrame(
        {"kind": pd.Categorical(list(genes[:2]))}, pd.Index(["p", "q"], dtype=object)
    )
    var = pd.DataFrame({"size": counts[0]}, pd.Index(list(genes), dtype=object))
    data = anndata.AnnData(form(counts), obs, var, layers={"counts": form(counts)})
    data.raw = data
    return data


def written(data, path):
    (data.write_zarr if path.suffix == ".zarr" else data.write_h5ad)(path)
    return path


WAYS = {
    "open": lambda paths, name: stoker.open(paths, {"x": name}),
    "concat": lambda paths, name: stoker.concat([stoker.open(p, {"x": name}) for p in paths]),
    "a file a row": lambda paths, name: stoker.open(paths, {"x": name}, rows="file"),
}


@pytest.mark.filterwarnings("ignore:.*[zZ]arr")
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_genes_are_put_in_one_order_or_refused(tmp_path, suffix, form):
    first, second, other = (
        written(with_genes(genes, form), tmp_path / f"{genes}.{suffix}")
        for genes in ("ABCD", "CADB", "ABCE")
    )
    expected = np.tile(with_genes("ABCD").X, (2, 1))
    for name in ("X", "layers/counts", "raw/X"):
        for way in WAYS.values():
            table = way([first, second], name)
            same(table["x"][:].reshape(4, 4), expected)
            same(
                table.select({"x": ("x", (..., [3, 0]))})["x"][:].reshape(4, 2), expected[:, [3, 0]]
            )
            with pytest.raises(stoker.DataError, match=r"'genes' \(..., E\).*ignore=\['genes'\]"):
                way([first, other], name)["x"][:]
    assert stoker.open([first, other], "X", ignore=["genes"])["X"][2, 3] == ord("E")
    shared = [stoker.open(path, {"x": ("X", slice(3))}) for path in (first, other)]
    same(stoker.concat(shared)["x"][:], expected[:, :3])
    same(stoker.open([first, second], "var/size", rows="file")["var/size"][1], expected[0])
    same(stoker.open([first, second], "counts", group="layers")["counts"][:], expected)
    table = stoker.open([first, second], ["X", "obs/kind", "obs/kind/codes"])
    assert list(stoker.open(first).fields) == ["X", "obs/kind"]
    for name in ("obs/kind", "obs/kind/codes"):
        assert names_of(table, name) == list("ABCA")


def write_version_0_7(path, genes, kinds):
    text = h5py.string_dtype()
    with h5py.File(path, "w") as file:
        file["X"] = with_genes(genes).X
        for name, index, columns in (("obs", "pq", ["kind"]), ("var", genes, [])):
            file[f"{name}/_index"] = np.array(list(index), text)
            file[name].attrs.update({"encoding-type": "dataframe", "encoding-version": "0.1.0"})
            file[name].attrs.update({"_index": "_index", "column-order": np.array(columns, text)})
        file["obs/kind"], file["obs/__categories/kind"] = np.int8([1, 0]), np.array(kinds, text)
        file["obs/__categories/kind"].attrs["ordered"] = False
        file["obs/kind"].attrs["categories"] = file["obs/__categories/kind"].ref


def write_version_0_6(path, genes, kinds):
    matrix = sparse.csr_matrix(with_genes(genes).X)
    with h5py.File(path, "w") as file:
        file.update({f"X/{name}": getattr(matrix, name) for name in ("data", "indices", "indptr")})
        file["X"].attrs.update({"h5sparse_format": "csr", "h5sparse_shape": matrix.shape})
        file["obs"] = np.array([("p", 1), ("q", 0)], [("index", "S1"), ("kind", "i1")])
        file["var"] = np.array([(gene,) for gene in genes], [("index", "S1")])
        file["uns/kind_categories"] = np.array(kinds, "S")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("write", [write_version_0_6, write_version_0_7])
def test_older_files_have_categories_and_genes_too(tmp_path, write):
    write(tmp_path / "0.h5ad", "ABC", ["B", "NK"])
    write(tmp_path / "1.h5ad", "BCA", ["NK", "T"])
    with_genes("CBA").write_h5ad(tmp_path / "2.h5ad")
    whole = anndata.concat([anndata.read_h5ad(path) for path in sorted(tmp_path.iterdir())])
    table = stoker.open(tmp_path)
    assert list(table.fields) == ["X", "obs/kind"]
    same(table["X"][:], sparse.csr_matrix(whole.X).toarray())
    assert names_of(table, "obs/kind") == whole.obs["kind"].tolist()
    assert names_of(stoker.open(tmp_path, "kind"), "kind") == whole.obs["kind"].tolist()


def test_a_square_matrix_has_the_usual_fields(tmp_path):
    assert list(stoker.open(written(with_genes("AB"), tmp_path / "a.h5ad")).fields) == [
        "X",
        "obs/kind",
    ]


def test_ordered_categories_keep_their_order(tmp_path):
    for kinds in ("bc", "ab", "cb"):
        data = with_genes("AB")
        data.obs["kind"] = pd.Categorical(list(kinds), list(kinds), ordered=True)
        data.write_h5ad(tmp_path / f"{kinds}.h5ad")
    table = stoker.open([tmp_path / "bc.h5ad", tmp_path / "ab.h5ad"], "kind")
    assert table.fields["kind"].names == list("abc") and names_of(table, "kind") == list("bcab")
    with pytest.raises(stoker.DataError, match="orders differ.*lookup"):
        stoker.open(tmp_path, "kind")


def names_of(table, field):
    return [table.fields[field].names[code] for code in table[field][:]]
