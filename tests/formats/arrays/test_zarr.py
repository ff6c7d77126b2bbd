"""Zarr stores, against zarr-python."""

import json
import pickle
import sys

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from zarr import codecs

import stoker
from tests.support import numbers, same

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

OURS = {
    "v3": {},
    "v3 plain": {"compressors": None},
    "v3 gzip": {"compressors": codecs.GzipCodec()},
    "v3 blosc": {"compressors": codecs.BloscCodec(shuffle="bitshuffle")},
    "v3 big-endian": {"serializer": codecs.BytesCodec(endian="big")},
    "v3 dots": {"chunk_key_encoding": {"name": "v2", "separator": "."}},
    "sharded": {"shards": (16, 6, 4)},
    "index first": {"shards": {"shape": (8, 3, 4), "index_location": "start"}},
    "v2": {"zarr_format": 2},
    "v2 zlib": {"zarr_format": 2, "compressors": numcodecs.Zlib()},
    "v2 blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc("lz4")},
    "v2 nested": {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
}
THEIRS = {
    "transposed": {"filters": codecs.TransposeCodec(order=(2, 1, 0))},
    "checksums": {"compressors": [codecs.ZstdCodec(), codecs.Crc32cCodec()], "shards": (8, 6, 4)},
    "v2 fortran": {"zarr_format": 2, "order": "F"},
    "v2 delta": {
        "zarr_format": 2,
        "filters": numcodecs.Delta("f4"),
        "compressors": numcodecs.LZ4(),
    },
}


def write(path, **options):
    array = zarr.create_array(
        path, shape=(37, 5, 4), chunks=(4, 3, 4), dtype="f4", fill_value=7, **options
    )
    array[:14], array[33:] = numbers(14, 5, 4), numbers(4, 5, 4, seed=1)  # the rest stays unwritten
    return array


@pytest.mark.parametrize("memory", ["1GB", "1"])
@pytest.mark.parametrize("kind", OURS | THEIRS)
def test_codecs_and_layouts(tmp_path, monkeypatch, kind, memory):
    monkeypatch.setenv("STOKER_MEMORY", memory)
    expected = write(tmp_path / "a.zarr", **(OURS | THEIRS)[kind])[:]
    table = stoker.open(tmp_path / "a.zarr")
    assert ("zarr-python" in stoker.DataLoader(table).explain()) == (kind in THEIRS)
    same(table["data"][[36, 2, 20, 2], 2:], expected[[36, 2, 20, 2], 2:].astype("f4"))
    same(pickle.loads(pickle.dumps(table))["data"][:], expected.astype("f4"))


def test_gzip_without_exported_symbols(tmp_path, system):
    same(write(tmp_path, **OURS["v3 gzip"])[:], stoker.open(tmp_path)["data"][:])


@given(
    st.lists(
        st.tuples(st.integers(1, 9), st.integers(1, 4), st.integers(1, 3)), min_size=1, max_size=3
    ),
    st.booleans(),
)
def test_any_grid(tmp_path_factory, axes, sharded):
    shape, chunks, counts = zip(*axes, strict=True)
    shards = tuple(np.multiply(chunks, counts).tolist()) if sharded else None
    values = numbers(*shape, dtype="i2") % 3  # chunks of zeros are not written
    zarr.create_array(
        path := tmp_path_factory.mktemp("z"), data=values, chunks=chunks, shards=shards
    )
    same(stoker.open(path, rows=-1)["data"][::-1], np.moveaxis(values, -1, 0)[::-1])


@pytest.mark.parametrize("version", [2, 3])
def test_groups_attributes_text_and_several_stores(tmp_path, version):
    for year in (9, 10):
        root = zarr.open_group(tmp_path / f"{year}.zarr", zarr_format=version)
        root.attrs["year"] = year
        for number in range(2):
            group = root.create_group(f"runs/run_{number}")
            group.create_array("x", data=np.arange(3.0) + number, fill_value=np.nan)
            group.create_array("name", shape=3, dtype=str)[:] = ["a", "é", ""]
    for source in (tmp_path, tmp_path / "*.zarr"):
        table = stoker.open(source, ["x", "name", "@year"], group="runs/*")
        assert table["x"][:].tolist() == [0, 1, 2, 1, 2, 3] * 2
        assert table["name"][:].tolist() == ["a", "é", ""] * 4
        assert table["@year"][:].tolist() == [9] * 6 + [10] * 6
    assert list(stoker.open(tmp_path / "9.zarr", group="runs/run_1").fields) == ["name", "x"]
    with pytest.raises(stoker.DataError, match="Did you mean 'runs/run_0/x'"):
        stoker.open(tmp_path / "9.zarr", "runs/run_0/y")


def test_damage_and_changes_are_errors(tmp_path):
    write(tmp_path / "a"), write(tmp_path / "b", **OURS["sharded"])
    for name in "ab":
        data = (path := tmp_path / name / "c/0/0/0").read_bytes()
        path.write_bytes(data[:-3])
        with pytest.raises(stoker.DataError, match="truncated or damaged") as error:
            stoker.open(tmp_path / name)[0]
        assert error.value.path == str(path)
    array = write(tmp_path / "c")
    (table := stoker.open(tmp_path / "c"))[0]
    array[36] = 1
    with pytest.raises(stoker.DataError, match="changed"):
        table[36]


def test_a_disk_cache_follows_the_chunks(tmp_path):
    array = write(tmp_path / "a")
    for value in (1, 2):
        array[20] = value
        assert stoker.open(tmp_path / "a").cache(disk=True)["data"][20, 0, 0] == value


def test_pickles_are_refused_and_the_extra_is_named(tmp_path, monkeypatch):
    write(tmp_path / "a", zarr_format=2), write(tmp_path / "b", **THEIRS["v2 delta"])
    monkeypatch.setitem(sys.modules, "zarr", None)
    assert stoker.open(tmp_path / "a")["data"][20, 0, 0] == 7
    with pytest.raises(ImportError, match=r"stoker\[zarr\]"):
        stoker.open(tmp_path / "b")
    document = json.loads((path := tmp_path / "a/.zarray").read_text())
    path.write_text(json.dumps(document | {"dtype": "|O", "filters": [{"id": "pickle"}]}))
    with pytest.raises(stoker.DataError, match="pickles"):
        stoker.open(tmp_path / "a")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("holder", ["", "a", "a/x"])
def test_an_extension_is_refused_unless_it_need_not_be_understood(tmp_path, holder):
    zarr.open_group(tmp_path).create_array("a/x", data=np.arange(3))
    edit(tmp_path / holder / "zarr.json", offset={"name": "offset", "must_understand": False})
    assert stoker.open(tmp_path, "a/x")["a/x"][:].tolist() == [0, 1, 2]
    edit(tmp_path / holder / "zarr.json", offset={"name": "offset"})
    for fields in (None, "a/x"):
        with pytest.raises(stoker.DataError, match="extension offset, which a reader must"):
            stoker.open(tmp_path, fields)


@pytest.mark.parametrize("version", [2, 3])
def test_a_vast_array_is_read_in_parts(tmp_path, version):
    shape, path = (10**12, 10**6), tmp_path / "a.zarr"
    array = zarr.create_array(path, shape=shape, chunks=(2, 10**4), dtype="u1", zarr_format=version)
    array[10**11, 5] = 7
    table = stoker.open(path)
    assert table[10**11]["data"].sum() == table["data"][10**11, 5] == 7
    assert stoker.open(path, rows=1)["data"][5, 10**11 : 10**11 + 2].tolist() == [7, 0]
    for read in (table, table["data"], stoker.open(path, rows=1)):
        with pytest.raises(stoker.DataError, match="a.zarr.*more memory than there is"):
            read[:]


def test_an_array_without_a_shape_is_not_taken_for_a_group(tmp_path):
    root = zarr.open_group(tmp_path, zarr_format=2)
    root["x"] = root["y"] = np.arange(3)
    (tmp_path / "y/.zarray").write_text('{"zarr_format": 2}')
    with pytest.raises(stoker.DataError, match="y..zarray.*its shape is None"):
        stoker.open(tmp_path)
