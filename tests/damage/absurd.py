"""Inputs that are well formed and cannot be right: for each, its seed and an edit of that."""

import gzip
import json
import struct
import tarfile
import zipfile
from functools import partial

import h5py
import numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tifffile

from tests.damage import seeds
from tests.damage.mutations import with_png_checksums

CASES = {}
GONE = object()


def add(seed, edits):
    CASES.update({f"{seed}: {name}": (seed, edit) for name, edit in edits.items()})


def setting(file, where, value):
    """Set a member of a JSON document. `where` is its path, with dots."""

    def edit(path):
        holder = document = json.loads((path / file).read_text())
        *steps, last = (int(step) if step.isdigit() else step for step in where.split("."))
        for step in steps:
            holder = holder[step]
        holder[last] = value
        if value is GONE:
            del holder[last]
        (path / file).write_text(json.dumps(document))

    return edit


def add_settings(seed, file, values):
    for where, each in values.items():
        named = {"gone" if value is GONE else f"{value!r:.40}": value for value in each}
        add(seed, {f"{file} {where} {n}": setting(file, where, v) for n, v in named.items()})


def packing(marker, offset, form, *values, then=bytes):
    """Overwrite the numbers at an offset from the first place where some bytes occur."""

    def edit(path):
        data = path.read_bytes()
        data = bytearray(gzip.decompress(data) if path.suffix == ".gz" else data)
        struct.pack_into(form, data, data.index(marker) + offset, *values)
        path.write_bytes(then(data))

    return edit


def replacing(old, new):
    def edit(path):
        data = path.read_bytes()
        assert old in data
        path.write_bytes(data.replace(old, new))

    return edit


def writing(make, file=""):
    return lambda path: (path / file).write_bytes(make())


def attribute(name, key, value):
    def edit(path):
        with h5py.File(path, "r+") as file:
            del file[name].attrs[key]
            if value is not GONE:
                file[name].attrs[key] = value

    return edit


def dataset(name, data=None, **options):
    def edit(path):
        with h5py.File(path, "r+") as file:
            attributes = dict(file[name].attrs)
            del file[name]
            file.create_dataset(name, data=data, **options).attrs.update(attributes)

    return edit


def column(array, old, new):
    """Write a table of one column, and replace some of its int32."""

    def edit(path):
        path.write_bytes(seeds.arrow(pa.table({"x": array})))
        replacing(*(np.array(each, "<i4").tobytes() for each in (old, new)))(path)

    return edit


def tar_header(size, kind=tarfile.REGTYPE):
    (info := tarfile.TarInfo("a.bin")).size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT) + b"x" * 999


def tiff_size(size):
    def edit(path):
        with tifffile.TiffFile(path, mode="r+") as file:
            for page in file.pages:
                for tag in page.tags["ImageWidth"], page.tags["ImageLength"]:
                    tag.overwrite(size, dtype=4)

    return edit


def zeros_under(codec, megabytes=1200):
    """A chunk that inflates to far more than its array."""
    piece = bytes(10**6)
    if codec == "lz4":  # numcodecs puts the size first
        return struct.pack("<I", 2000 * 10**6) + numcodecs.LZ4().encode(piece)[4:]
    return numcodecs.get_codec({"id": codec}).encode(piece) * megabytes


def inflating(codec):
    def edit(path):
        setting(".zarray", "compressor", {"id": codec})(path)
        (path / "0.0").write_bytes(zeros_under(codec))

    return edit


SHAPES = [[-1, 4], [12.5, 4], "12", None, [12], [[12], 4], [True, 4], [12, 2**40], [2**62, 2**62]]
CHUNKS = [[0, 4], [-4, 4], [4], [2**40, 4], [4, 2**26], None, ["4", 4]]
V2 = {"shape": [*SHAPES, [2**40, 4], [0, 2**70]], "chunks": CHUNKS, "zarr_format": [GONE, 9]}
V2 |= {"dimension_separator": [5, "x"], "fill_value": ["x", [1], {}], "order": ["X"]}
V2 |= {"dtype": ["<f3", 4, "<U500000000", "<f8"], "compressor": ["zstd", {"id": "x"}]}
add_settings("v2.zarr", ".zarray", V2)
add_settings("fortran.zarr", ".zarray", {"shape": SHAPES[-2:], "chunks": CHUNKS})
add("v2.zarr", {f"{codec} bomb": inflating(codec) for codec in ("zstd", "gzip")})
add("fortran.zarr", {f"{codec} bomb": inflating(codec) for codec in ("zstd", "gzip", "bz2", "lz4")})
add("v2.zarr", {"attributes are a list": writing(lambda: b"[1]", ".zattrs")})

NEW = {"name": "new"}
V3 = {"shape": SHAPES, "chunk_grid.configuration.chunk_shape": CHUNKS, "attributes": [[1], "x"]}
V3 |= {"new": [1, NEW, NEW | {"must_understand": True}], "storage_transformers": [[NEW]]}
V3 |= {"chunk_grid": [NEW], "chunk_key_encoding": [NEW], "codecs.1": [NEW], "data_type": [NEW]}
V3 |= {"chunk_key_encoding.configuration.separator": [5, "x"], "node_type": ["group", "x"]}
V3 |= {"codecs.0.configuration.endian": ["middle"], "codecs": [[]], "dimension_names": [5]}
add_settings("v3.zarr", "zarr.json", V3 | {"fill_value": ["x", [1, 2]], "zarr_format": [4]})
add_settings("text.zarr", "zarr.json", {"new": [NEW], "storage_transformers": [[NEW]]})
add_settings("text.zarr", "zarr.json", {"chunk_grid.configuration.chunk_shape": [[0], [2**40]]})
add("text.zarr", {"count": writing(lambda: numcodecs.Zstd().encode(b"\0\0\0\x7f"), "c/0")})
SHARDS = {"codecs.0.configuration.chunk_shape": [[0, 4], [3, 4], [16, 4], [4]]}
SHARDS |= {"chunk_grid.configuration.chunk_shape": [[2**40, 4], [0, 4]]}
SHARDS |= {"codecs.0.configuration.index_location": ["middle"]}
add_settings("sharded.zarr", "zarr.json", SHARDS | {"codecs.0.configuration.codecs.1": [NEW]})
add_settings("xarray3.zarr", "zarr.json", {"new": [NEW], "attributes": [5]})
add_settings("xarray3.zarr", "t/zarr.json", {"attributes.scale_factor": ["x", [1, [2]], 10**400]})
add_settings("xarray2.zarr", "t/.zattrs", {"_ARRAY_DIMENSIONS": [5]})
add_settings("cells.zarr", "X/.zattrs", {"shape": [GONE, [12], [12, 2**62], [12, None]]})
add_settings("cells.zarr", "X/indptr/.zarray", {"shape": [[2**40], []]})
add_settings("cells.zarr", "var/.zattrs", {"_index": ["a\0"]})
add_settings("cells.zarr", "obs/.zattrs", {"column-order": [GONE, 5, [5]]})

add_settings(
    "coco", "a.json", {"images.0.file_name": ["a\0"], "annotations.0.bbox": [[10**400] * 4]}
)
add_settings("saved", "state.json", {"_data_files.0.filename": ["a\0.arrow"]})

MATRICES = [GONE, "x", [12], [12, -1], [2**40, 4], [12, 2**40], [12, 2**62], [12, 2], [np.nan, 4]]
add("a.h5ad", {f"shape {n}": attribute("X", "shape", each) for n, each in enumerate(MATRICES)})
VAST = {"shape": (2**40,), "dtype": "i4", "chunks": (64,)}
PARTS = ["X/indptr", "X/indices", "obs/kind/codes", "obs/kind/categories", "obs/count/mask"]
add("a.h5ad", {f"vast {name}": dataset(name, **VAST) for name in [*PARTS, "var/_index"]})
add("a.h5ad", {f"scalar {name}": dataset(name, 7) for name in PARTS})
add(
    "a.h5ad",
    {
        "falling indptr": dataset("X/indptr", np.arange(13)[::-1]),
        "indptr of text": dataset("X/indptr", ["x"] * 13),
        "indptr of fractions": dataset("X/indptr", np.arange(13) / 2),
        "negative indices": dataset("X/indices", np.full(32, -1)),
        "codes beyond": dataset("obs/kind/codes", np.full(12, 3)),
        "codes are fractions": dataset("obs/kind/codes", np.full(12, 0.5)),
        "unknown encoding": attribute("X", "encoding-type", "new"),
        "no order": attribute("obs", "column-order", GONE),
    },
)
add("a.h5", {"vast rows": dataset("x", shape=(12, 2**40), dtype="f4", chunks=(1, 64))})
add(
    "a.h5",
    {"vast text": dataset("name", shape=(12, 2**40), dtype=h5py.string_dtype(), chunks=True)},
)

WORDS, RUNS = pa.array(["a" * 77, "b"]), pa.array([[1] * 77, [2]])
CODES = pa.DictionaryArray.from_arrays(pa.array([1, 0, 1, 1], "int32"), ["a", "b"])
add(
    "a.arrow",
    {
        "offsets of text": column(WORDS, [0, 77, 78], [0, 2**31 - 1, 78]),
        "offsets of lists": column(RUNS, [0, 77, 78], [0, -5, 78]),
        "code beyond": column(CODES, [1, 0, 1, 1], [1, 0, 1, 2**30]),
        "count of numbers": column(pa.array([0.5] * 77), [77, 0], [77, 256]),
        "count of nulls": column(pa.nulls(77), [77, 0], [77, 256]),
        "count of empty records": column(pa.array([{}] * 77), [77, 0], [77, 256]),
        "nulls in a list": column(
            pa.array([[None] * 77], pa.large_list(pa.null())), [77, 0], [77, 256]
        ),
    },
)
LATE = pa.array([2**62], pa.timestamp("ms"))
UNFIT = {
    "year in a record": pa.StructArray.from_arrays([LATE], "a"),
    "year as a category": LATE.dictionary_encode(),
    "zone": pa.StructArray.from_arrays([pa.array([0], pa.timestamp("s", "No/Where"))], "a"),
    "members of one name": pa.StructArray.from_arrays([pa.array([1])] * 2, "aa"),
}
add("a.arrow", {n: writing(partial(seeds.arrow, pa.table({"x": x}))) for n, x in UNFIT.items()})
DATED = pa.table({"x": UNFIT["year in a record"]})
add("a.parquet", {"year in a record": partial(pq.write_table, DATED)})
NULLS = pa.DictionaryArray.from_arrays(pa.array([0], "int32"), pa.nulls(77))
add("a.arrow", {"count of categories": column(NULLS, [77, 0], [77, 256])})
add("lz4.arrow", {"inflated size": packing(b"\x04\x22\x4d\x18", -8, "<q", 2**40)})
add("zstd.arrows", {"inflated size": packing(b"\x28\xb5\x2f\xfd", -8, "<q", 2**31)})
# Thrift's headers of fields, and then a count in zigzag form.
add(
    "a.parquet",
    {
        "more rows than groups": replacing(b"\x16\x18\x19\x2c", b"\x16\x7e\x19\x2c"),
        "fewer rows than groups": replacing(b"\x16\x18\x19\x2c", b"\x16\x04\x19\x2c"),
        "type of a chunk": replacing(b"\x1c\x15\x04\x19", b"\x1c\x15\x02\x19"),
        "negative rows": replacing(b"\x16\x18\x19\x2c", b"\x16\x01\x19\x2c"),
        "length of the footer": writing(lambda: b"PAR1" + bytes(99) + b"\xff\xff\xff\x7fPAR1"),
    },
)

for size in (2**31, 2**32 - 512, 2**62):
    add("a.tar", {f"size {size}": writing(lambda size=size: tar_header(size))})
    add("a.tar.gz", {f"size {size}": writing(lambda size=size: gzip.compress(tar_header(size)))})
add("a.tar.gz", {"long name": writing(lambda: gzip.compress(tar_header(2**32, b"L")))})
add("folder.tar", {"size": writing(lambda: tar_header(2**40))})
for seed in ("folder.zip", "arrays.zip"):
    add(seed, {"size": packing(b"PK\x01\x02", 24, "<I", 2**32 - 2)})
for seed in ("folder.zip", "arrays.zip", "deflated.npz"):
    add(seed, {"stored size": packing(b"PK\x01\x02", 20, "<II", 2**32 - 2, 2**32 - 2)})
LONG = seeds.NPY.replace(b"(12, 4), }" + b" " * 9, b"(12, 4000000000), }")
add("a.npy", {"shape": writing(lambda: LONG), "type": replacing(b"<f4", b"|V0")})
add("a.npy.gz", {"shape": writing(lambda: gzip.compress(LONG))})
add("deflated.npz", {"shape": writing(lambda: seeds.zipped({"x.npy": LONG}, zipfile.ZIP_DEFLATED))})

for side in (9000, 13_000, 65_000):  # Pillow warns of the second, and refuses the third
    PNG = packing(b"IHDR", 4, ">II", side, side, then=with_png_checksums)
    add("a.jpg", {f"side {side}": packing(b"\xff\xc0", 5, ">HH", side, side)})
    add("progressive.jpg", {f"side {side}": packing(b"\xff\xc2", 5, ">HH", side, side)})
    add("a.bmp", {f"side {side}": packing(b"BM", 18, "<ii", side, side)})
    add("a.ppm", {f"side {side}": replacing(b"16 24", b"%d %d" % (side, side))})
    add("a.gif", {f"side {side}": packing(b",\0\0\0\0\x10\0", 5, "<HH", side, side)})
    add("a.webp", {f"side {side}": packing(b"\x9d\x01\x2a", 3, "<HH", side, side)})
    add("a.jp2", {f"side {side}": packing(b"ihdr", 4, ">II", side, side)})
    for seed in ("a.png", "deep.png"):
        add(seed, {f"side {side}": PNG})
    for seed in ("a.tif", "pages.tif"):
        add(seed, {f"side {side}": tiff_size(side)})
OME = """<OME><Image><Pixels DimensionOrder="XYCZT" SizeX="16" SizeY="24" SizeC="1" SizeZ="1000000"
SizeT="1"><TiffData IFD="0" PlaneCount="1"/></Pixels></Image></OME>"""
write_grey = partial(tifffile.imwrite, data=seeds.PIXELS[..., 0], metadata=None)
add("pages.tif", {"planes": partial(write_grey, description=OME)})
add("a.tif", {"JPEG": lambda path: (write_grey(path, compression="jpeg"), tiff_size(13_000)(path))})
add("frames.png", {"frames": packing(b"acTL", 4, ">I", 2**30, then=with_png_checksums)})
add("frames.gif", {"canvas": packing(b"GIF", 6, "<HH", 13_000, 13_000)})
add("frames.webp", {"canvas": packing(b"VP8X", 12, "<HxH", 12_999, 12_999)})

add("a.wav", {"size": packing(b"data", 4, "<I", 2**30), "rate": packing(b"fmt ", 12, "<I", 0)})
add("a.wav", {"no channels": packing(b"fmt ", 10, "<H", 0)})
add("a.flac", {f"{n} samples": packing(b"fLaC", 22, ">I", n) for n in (2 * 10**8, 2**32 - 1)})
add(
    "a.mp4",
    {"frames": packing(b"stsz", 8, ">II", 1, 2**28), "box": packing(b"mdat", -4, ">I", 2**31)},
)
add("a.mkv", {"segment": packing(b"\x18S\x80g", 6, ">I", 2**30)})
add("a.nii", {"shape": packing(b"\x5c\x01", 42, "<3h", *[32_000] * 3)})
for side in (600, 32_000):
    grow = packing(b"\x5c\x01", 42, "<3h", *[side] * 3, then=gzip.compress)
    add("a.nii.gz", {f"side {side}": grow})
