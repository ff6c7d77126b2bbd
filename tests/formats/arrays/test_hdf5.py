"""HDF5 against h5py, and each way in which a direct reader goes silently wrong."""

import ctypes
import pickle
import sys

import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import stoker
from tests.support import numbers, same, write_h5

FILTERS = [
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True, "fletcher32": True},
    {"compression": "lzf", "shuffle": True},
    {"fletcher32": True},
    {"shuffle": True},
    dict(hdf5plugin.Zstd()),
    dict(hdf5plugin.Blosc()),
    dict(hdf5plugin.LZ4()),
]
DTYPES = [
    "u1",
    "<i2",
    ">i2",
    "<f2",
    "<f4",
    ">f8",
    "<i8",
    "?",
    "<c8",
    "S3",
    [("a", ">i4"), ("b", "<f8", (2,))],
]


def agrees(path, name="x"):
    with h5py.File(path) as file:
        expected = file[name][...]
    table = stoker.open(path, [name])
    rows = np.random.default_rng(0).integers(0, len(expected), 3 * len(expected))
    same(table[name][rows], expected[rows])
    same(pickle.loads(pickle.dumps(table))[name][:], expected)
    return stoker.DataLoader(table).explain()


@given(st.data())
def test_any_dataset_and_index_agree_with_h5py(tmp_path_factory, data):
    shape = data.draw(npst.array_shapes(max_dims=4, max_side=9))
    dtype, axis = (
        np.dtype(data.draw(st.sampled_from(DTYPES))),
        data.draw(st.integers(0, len(shape) - 1)),
    )
    options = data.draw(st.sampled_from(FILTERS))
    if options or data.draw(st.booleans()):
        options = options | {"chunks": tuple(data.draw(st.integers(1, size)) for size in shape)}
    path = write_h5(
        tmp_path_factory.mktemp("h5") / "a.h5",
        {"x": numbers(*shape, dtype=dtype)},
        data.draw(st.sampled_from([None, "latest"])),
        **options,
    )
    stoker.configure(memory=data.draw(st.sampled_from([0, "1GB"])), mmap=data.draw(st.booleans()))
    with h5py.File(path) as file:
        expected = np.moveaxis(file["x"][...], axis, 0)
    column = stoker.open(path, rows=axis)["x"]
    lists = st.tuples(
        *(
            st.one_of(
                st.slices(n),
                st.integers(-n, n - 1),
                st.lists(st.integers(-n, n - 1), min_size=3, max_size=3),
            )
            for n in expected.shape
        )
    )
    for _ in range(4):
        index = data.draw(
            st.one_of(
                npst.basic_indices(expected.shape, allow_newaxis=True),
                npst.integer_array_indices(expected.shape),
                lists,
            )
        )
        same(column[index], expected[index])


@pytest.mark.parametrize("options", FILTERS)
@pytest.mark.parametrize("memory", [0, "1GB"])
def test_each_filter_on_each_system(tmp_path, system, options, memory):
    stoker.configure(memory=memory)
    chunks = {"chunks": (150, 7, 4)} if options else {}
    words = agrees(write_h5(tmp_path / "a.h5", {"x": numbers(400, 9, 10)}, **options, **chunks))
    assert ("h5py" in words) == (options == FILTERS[-1])


@pytest.mark.parametrize("options", FILTERS[1:-1])
def test_known_filters_need_no_slice_from_h5py(tmp_path, monkeypatch, options):
    x = np.repeat(numbers(40, 2), 64, axis=1)
    table = stoker.open(write_h5(tmp_path / "a.h5", {"x": x}, chunks=(4, 128), **options))
    monkeypatch.setattr(h5py.Dataset, "__getitem__", None)
    same(table["x"][:], x)


@given(st.data())
def test_uncompressed_chunks_of_whole_rows_are_read_in_place(tmp_path_factory, monkeypatch, data):
    """Files differ in their chunks, and windows cross from one chunk to the next."""
    folder, arrays = tmp_path_factory.mktemp("h5"), []
    row = data.draw(npst.array_shapes(min_dims=0, max_dims=2, max_side=4))
    dtype, span = data.draw(st.sampled_from(["u1", ">i2", "<f8"])), data.draw(st.integers(1, 5))
    for number in range(data.draw(st.integers(1, 3))):
        x = (numbers(data.draw(st.integers(5, 30)), *row, dtype=dtype) + number).astype(dtype)
        height = data.draw(st.integers(1, len(x)))
        with h5py.File(folder / f"{number}.h5", "w", userblock_size=512 * number) as file:
            dataset = file.create_dataset("x", x.shape, dtype, chunks=(height, *row))
            for top in data.draw(st.permutations(range(0, len(x), height))):
                dataset[top : top + height] = x[top : top + height]
                file.flush()  # so that the chunks lie in this order
        arrays.append(x)
    stoker.configure(memory=data.draw(st.sampled_from([0, "1GB"])))
    table = stoker.open(folder)
    assert "read in place" in stoker.DataLoader(table).explain()
    monkeypatch.setattr("stoker.formats.arrays.hdf5.chunks.ChunkDecoder.decode", None)
    expected = np.stack([x[at : at + span] for x in arrays for at in range(len(x) - span + 1)])
    order = np.random.default_rng(0).permutation(len(expected))
    index = order, slice(None), *[slice(1, None)] * data.draw(st.integers(0, len(row)))
    same(table.window({"x": range(span)})["x"][index], expected[index])


@pytest.mark.parametrize("unfinished", [0, 1])
def test_a_missing_uncompressed_chunk_reads_as_the_fill_value(tmp_path, unfinished):
    expected = numbers(2, 40, 3, dtype="f4")
    expected[unfinished, 36:] = 7
    for number, x in enumerate(expected):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            dataset = file.create_dataset("x", x.shape, x.dtype, chunks=(4, 3), fillvalue=7)
            written = 36 if number == unfinished else 40
            dataset[:written] = x[:written]
    table = stoker.open(tmp_path)
    for rows in (np.s_[:40], np.s_[:], np.s_[40:]):
        same(table["x"][rows], np.concatenate(expected)[rows])


@pytest.mark.parametrize("shape", [(4, 6), (6, 6)])
@pytest.mark.parametrize("libver", [None, "latest"])
def test_an_unlimited_axis_that_is_not_the_first(tmp_path, shape, libver):
    agrees(
        write_h5(
            tmp_path / "a.h5",
            {"x": numbers(*shape)},
            libver,
            chunks=(2, 2),
            maxshape=(shape[0], None),
        )
    )


def test_a_chunk_map_with_wrong_offsets_is_not_believed(tmp_path, monkeypatch):
    from stoker.formats.arrays.hdf5 import chunks

    listed = chunks._list_chunks
    monkeypatch.setattr(chunks, "_list_chunks", lambda dataset: listed(dataset) - [0, 512, 0, 0, 0])
    agrees(write_h5(tmp_path / "a.h5", {"x": numbers(40, 6)}, chunks=(2, 3)))


@pytest.mark.skipif(sys.platform == "win32", reason="h5py's modules do not export HDF5 there")
def test_many_chunks_are_listed_in_c_as_h5py_lists_them(tmp_path):
    from stoker.formats.arrays.hdf5 import chunks

    path = write_h5(tmp_path / "a.h5", {"x": numbers(4000, 6)}, chunks=(1, 2), compression="lzf")
    with h5py.File(path) as file:
        listed = []
        file["x"].id.chunk_iter(lambda chunk: listed.append([*chunk[1:], *chunk[0]]))
        assert chunks._list_in_c(file["x"], 12_000).tolist() == listed
        assert chunks._list_in_c(file["x"], 11_999) is None
    agrees(path)


def test_a_user_block_and_a_dataset_that_was_never_written(tmp_path):
    with h5py.File(path := tmp_path / "a.bin", "w", userblock_size=1024) as file:
        file["plain"] = numbers(5, 3)
        file.create_dataset("chunked", data=numbers(5, 3), chunks=(2, 2), compression="gzip")
        file.create_dataset("never", (5, 3), "f4", fillvalue=7)
    for name in ("plain", "chunked", "never"):
        agrees(path, name)


@pytest.mark.skipif(sys.platform == "win32", reason="h5py's modules do not export HDF5 there")
def test_edge_chunks_that_are_stored_unfiltered(tmp_path):
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk((4, 4))
    properties.set_shuffle()
    assert ctypes.CDLL(h5py.h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(properties.id), 2) >= 0
    with h5py.File(path := tmp_path / "a.h5", "w", libver="latest") as file:
        made = h5py.h5d.create(
            file.id, b"x", h5py.h5t.NATIVE_FLOAT, h5py.h5s.create_simple((6, 6)), properties
        )
        h5py.Dataset(made)[...] = numbers(6, 6)
    agrees(path)


def test_a_stored_type_that_differs_from_the_one_in_memory(tmp_path):
    twelve_bits = h5py.h5t.STD_I16LE.copy()
    twelve_bits.set_precision(12)
    twelve_bits.set_offset(2)
    bfloat = h5py.h5t.IEEE_F32LE.copy()
    bfloat.set_fields(15, 7, 8, 0, 7)
    bfloat.set_precision(16)
    bfloat.set_size(2)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        for name, kind in {"twelve": twelve_bits, "bfloat": bfloat}.items():
            made = h5py.h5d.create(file.id, name.encode(), kind, h5py.h5s.create_simple((9,)))
            h5py.Dataset(made)[...] = np.arange(-4, 5)
    assert "stored type" in agrees(path, "twelve")
    assert "stored type" in agrees(path, "bfloat")


@pytest.mark.parametrize("memory", [0, "1GB"])
def test_variable_length_data(tmp_path, memory):
    stoker.configure(memory=memory)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["words"] = ["a", "", "café"] * 200
        file["pairs"] = [["a", "b"]] * 600
        runs = file.create_dataset("runs", (600,), h5py.vlen_dtype("i4"))
        for row in range(600):
            runs[row] = np.arange(row % 5)
    for name in ("words", "pairs", "runs"):
        agrees(path, name)
    batch = next(iter(stoker.DataLoader(stoker.open(path), batch_size=3)))
    assert batch["words"] == ["a", "", "café"]
    assert [row.tolist() for row in batch["runs"]] == [[], [0], [0, 1]]
    same(stoker.open(path).pad("runs", 3)["runs"][2], np.array([0, 1, 0], "i4"))


def test_links_into_other_files(tmp_path):
    write_h5(tmp_path / "other.h5", {"pad": numbers(99), "g/x": numbers(8, 3, seed=1)})
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["decoy"] = numbers(800, 3)
        file["x"] = h5py.ExternalLink("other.h5", "g/x")
        file["group"] = h5py.ExternalLink("other.h5", "g")
    agrees(path)
    same(stoker.open(path, group="group")["x"][:], numbers(8, 3, seed=1))


def test_a_filter_mask_skips_filters_one_by_one(tmp_path):
    x = np.random.default_rng(0).integers(0, 2**32, (8, 64), "u4")
    x[:4] = 1
    path = write_h5(tmp_path / "a.h5", {"x": x}, chunks=(1, 64), shuffle=True, compression="lzf")
    with h5py.File(path) as file:
        assert {file["x"].id.get_chunk_info(n).filter_mask for n in range(8)} == {0, 2}
    agrees(path)


def test_filters_in_an_unusual_order(tmp_path):
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk((4, 16))
    properties.set_fletcher32()
    properties.set_deflate(4)
    properties.set_shuffle()
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        made = h5py.h5d.create(
            file.id, b"x", h5py.h5t.NATIVE_FLOAT, h5py.h5s.create_simple((12, 16)), properties
        )
        h5py.Dataset(made)[...] = numbers(12, 16)
    assert "fletcher32 + deflate + shuffle" in agrees(path)


def test_unallocated_chunks_and_layouts_that_belong_to_h5py(tmp_path):
    write_h5(tmp_path / "source.h5", {"x": numbers(4, 3)})
    layout = h5py.VirtualLayout((6, 3), "f4")
    layout[1:5] = h5py.VirtualSource(str(tmp_path / "source.h5"), "x", (4, 3))
    compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    compact.set_layout(h5py.h5d.COMPACT)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset(
            "sparse", (9, 4), "i2", chunks=(2, 2), fillvalue=-3, compression="gzip"
        )[3] = 5
        file.create_dataset("empty", (9, 4), "i2", chunks=(2, 2), fillvalue=8)
        file.create_virtual_dataset("virtual", layout, fillvalue=-1)
        file.create_dataset("compact", data=numbers(5, 2), dcpl=compact)
        file.create_dataset(
            "external", data=numbers(5, 2), external=[(str(tmp_path / "raw"), 0, 40)]
        )
        file.create_dataset("items", (4,), ("f4", (2, 3)), chunks=(3,))[...] = numbers(4, 2, 3)
        file.create_dataset("scaled", data=numbers(9, dtype="i4"), scaleoffset=0)
    for name in ("sparse", "empty", "virtual", "compact", "external", "items", "scaled"):
        agrees(path, name)


def test_compound_types_with_padding_and_mixed_byte_order(tmp_path):
    dtype = np.dtype(
        {"names": ["pt", "n"], "formats": [">f4", "<i2"], "offsets": [4, 12], "itemsize": 24}
    )
    x = np.zeros((6, 5), dtype)
    x["pt"], x["n"] = numbers(6, 5), numbers(6, 5, seed=1)
    agrees(path := write_h5(tmp_path / "a.h5", {"x": x}))
    same(stoker.open(path, {"pt": "x/pt"})[[3, 1]], {"pt": x["pt"][[3, 1]]})
    assert (
        next(iter(stoker.DataLoader(stoker.open(path), 2)))["x"]["pt"].tolist()
        == x["pt"][:2].tolist()
    )


def test_open_handles(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"g/x": numbers(6, 2)}, chunks=(2, 2))
    with h5py.File(path, locking=False) as file:
        tables = [
            stoker.open(file["g"]),
            stoker.open({"x": file["g/x"]}),
            stoker.open(path, group="g"),
        ]
    for table in tables:
        same(table["x"][:], numbers(6, 2))
    for handle in (
        h5py.File(path, "r+"),
        h5py.File("memory", "w", driver="core", backing_store=False),
    ):
        with handle as file:
            file["y"] = np.arange(4)
            table = stoker.open(file, ["y"])
            file["y"][2] = 9  # not flushed
            assert table["y"][:].tolist() == [0, 1, 9, 3]
        with pytest.raises(stoker.DataError, match="closed"):
            table[0]


def test_references(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["r"] = np.array([file.create_group(name).ref for name in "ab"], h5py.ref_dtype)
    with h5py.File(path) as file:
        assert file[stoker.open(path)["r"][1]].name == "/b"


def test_files_of_unequal_length_and_unlike_storage(tmp_path, system):
    parts = [numbers(n, 3, seed=n) for n in (5, 0, 7, 2)]
    write_h5(tmp_path / "p1.h5", {"x": parts[0]})
    write_h5(tmp_path / "p2.h5", {"x": parts[1]})
    write_h5(tmp_path / "p10.h5", {"x": parts[2]}, chunks=(3, 2), compression="gzip")
    write_h5(tmp_path / "p11.h5", {"x": parts[3].astype(">f4")})
    for source in (tmp_path, str(tmp_path / "p*.h5")):
        batch = stoker.open(source).select([..., "_stem", "_row", "_index"])[[13, 0, 6]]
        same(batch["x"], np.concatenate(parts)[[13, 0, 6]])
        assert [batch[name].tolist() for name in ("_stem", "_row", "_index")] == [
            ["p11", "p1", "p10"],
            [1, 0, 1],
            [13, 0, 6],
        ]


def test_bad_input_names_the_file_and_the_remedy(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"images": numbers(4, 2), "labels": numbers(5)})
    other = write_h5(tmp_path / "b.h5", {"images": numbers(4, 2, dtype="i4")})
    wider = write_h5(tmp_path / "c.h5", {"images": numbers(4, 3)})
    (cut := tmp_path / "cut.h5").write_bytes(path.read_bytes()[:-9])
    cases = {
        r"none.h5: no such file": lambda: stoker.open(tmp_path / "none.h5"),
        r"\*.x: no file matches": lambda: stoker.open(tmp_path / "*.x"),
        r"a.h5.*'images', 'labels'.*mean 'images'": lambda: stoker.open(path, ["imags"]),
        r"a.h5.*images \(4, 2\), labels \(5,\).*fields=": lambda: stoker.open(path),
        r"b.h5.*float32.*int32": lambda: stoker.open([path, other], ["images"]),
        r"c.h5.*\(2,\).*\(3,\).*ragged=": lambda: stoker.open([path, wider], ["images"])[:2],
        r"cut.h5.*truncated": lambda: stoker.open(cut),
    }
    for pattern, attempt in cases.items():
        with pytest.raises(stoker.DataError, match=pattern):
            attempt()


@pytest.mark.parametrize("options", [{"fletcher32": True}, {"compression": "gzip"}])
def test_a_damaged_chunk(tmp_path, system, options):
    path = write_h5(tmp_path / "a.h5", {"x": numbers(12, 50)}, chunks=(4, 50), **options)
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(1).byte_offset
    data = bytearray(path.read_bytes())
    data[offset + 40] ^= 0x55
    path.write_bytes(data)
    table = stoker.open(path)
    with pytest.raises(stoker.DataError, match="checksum") as caught:
        table[5]
    assert (caught.value.path, caught.value.field, caught.value.row) == (str(path), "x", 4)
    same(table["x"][8:], numbers(12, 50)[8:])


def test_a_filter_that_is_not_installed(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        x = file.create_dataset(
            "x", (4,), "u1", chunks=(4,), compression=32999, allow_unknown_filter=True
        )
        x.id.write_direct_chunk((0,), b"abc")
    with pytest.raises(stoker.DataError, match="a.h5.*filter 32999.*not installed"):
        stoker.open(path)[0]
