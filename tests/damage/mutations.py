"""Damages a file or a folder at random.

Changed bytes seldom get past a checksum or a parser. So checksums are often mended, and the values
of JSON documents and of HDF5 files are changed as values.
"""

import gzip
import json
import zlib
from contextlib import suppress

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.damage import seeds

NUMBERS = [0, 1, 2, 3, -1, -2, 255, 13_000, 65_535, 2**31 - 1, 2**32, 2**40, 2**62, 2**63 - 1]
WORDS = ["", "x", "/", "..", "a\0", "NaN", "<U3", "|O", "|V0", "float64", "bool", "array", "group"]
WORDS += ["csr_matrix", "categorical", "dataframe", "nullable-integer", "List", "Image", "Audio"]
ODD = [None, True, 0.5, 1e308, float("nan"), 10**30, [], [[]], [1, [2]], ["a"], {}, {"name": "x"}]


def damage(path, rng):
    if path.is_dir():
        files = sorted(each for each in path.rglob("*") if each.is_file())
        documents = [each for each in files if each.read_bytes().startswith(b"{")]
        path = rng.choice(documents if documents and rng.random() < 0.7 else files)
        if rng.random() < 0.05:
            return path.unlink()
    if (data := path.read_bytes()).startswith(b"\x89HDF"):
        return _damage_hdf5(path, rng)
    return path.write_bytes(_damaged(data, path.suffix, rng))


def other_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        reach = min(rng.choice([len(data), len(data), 200]), len(data))  # headers come first
        at = rng.randrange(reach + 1)
        width, order = rng.choice([2, 4, 8]), rng.choice(["little", "big"])
        number = (rng.choice(NUMBERS) % 256**width).to_bytes(width, order)
        if rng.random() < 0.5:
            data[at - at % width : at - at % width + width] = number
            continue
        new = rng.choice([rng.randbytes(1), rng.randbytes(4), number, b"9" * 6, b'"'])
        data[at : at + len(new) * (rng.random() < 0.9)] = new
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


def other_value(value, rng):
    """Return a JSON value in which one member, at any depth, is changed or left out."""
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        value = value.copy()
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.1:
            del value[key]
        else:
            value[key] = other_value(value[key], rng)
        return value
    alike = {int: NUMBERS, str: WORDS}.get(type(value), ODD)
    return rng.choice(rng.choice([alike, alike, NUMBERS + WORDS + ODD]))


def with_png_checksums(data):
    data, at = bytearray(data), 8
    while (end := at + 8 + int.from_bytes(data[at : at + 4])) + 4 <= len(data):
        data[end : end + 4] = zlib.crc32(data[at + 4 : end]).to_bytes(4)
        at = end + 4
    return bytes(data)


def _with_tar_checksums(data):
    data = bytearray(data)
    for at in range(0, len(data) - 511, 512):
        if data[at + 257 : at + 262] == b"ustar":
            data[at + 148 : at + 156] = b" " * 8
            data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
    return bytes(data)


def _damaged(data, suffix, rng):
    if rng.random() < 0.25:
        return other_bytes(data, rng)
    if suffix == ".gz":
        return gzip.compress(_damaged(gzip.decompress(data), "", rng), mtime=0)
    if suffix == ".png":
        return with_png_checksums(other_bytes(data, rng))
    if data[257:262] == b"ustar":
        return _with_tar_checksums(other_bytes(data, rng))
    if suffix == ".safetensors":
        end = 8 + int.from_bytes(data[:8], "little")
        header = _other_json(data[8:end], rng)
        return len(header).to_bytes(8, "little") + header + data[end:]
    if b"huggingface" in data and suffix in (".parquet", ".arrow") and rng.random() < 0.7:
        return _other_features(data, suffix, rng)
    with suppress(ValueError):
        return _other_json(data, rng)
    with suppress(ValueError, IndexError):
        lines = data.splitlines()
        number = rng.randrange(len(lines) or 1)
        lines[number] = _other_json(lines[number], rng)
        return b"\n".join(lines)
    return other_bytes(data, rng)


def _other_json(text, rng):
    return json.dumps(other_value(json.loads(text), rng)).encode()


def _other_features(data, suffix, rng):
    is_parquet = suffix == ".parquet"
    table = pq.read_table(pa.py_buffer(data)) if is_parquet else pa.ipc.open_stream(data).read_all()
    features = json.loads(table.schema.metadata[b"huggingface"])["info"]["features"]
    notes = {"huggingface": json.dumps({"info": {"features": other_value(features, rng)}})}
    table = table.replace_schema_metadata(notes)
    if is_parquet:
        return seeds.written(lambda buffer: pq.write_table(table, buffer))
    return seeds.arrow(table, pa.ipc.new_stream)


def _damage_hdf5(path, rng):
    if rng.random() < 0.3:
        return path.write_bytes(other_bytes(path.read_bytes(), rng))
    # h5py refuses some of the values, and the file then stays as it is.
    with h5py.File(path, "r+") as file, suppress(TypeError, ValueError, OSError):
        file.visit((names := ["/"]).append)
        item = file[name := rng.choice(names)]
        if item.attrs and rng.random() < 0.6:
            value = item.attrs[key := rng.choice(sorted(item.attrs))]
            del item.attrs[key]
            item.attrs[key] = other_value(np.asarray(value).tolist(), rng)
        elif name != "/":
            _replace(file, name, rng)
    return None


def _replace(file, name, rng):
    """Put a group, other values or a vast unwritten dataset in an item's place."""
    item = file[name]
    values = np.asarray(item[()]) if isinstance(item, h5py.Dataset) else np.arange(12)
    attributes, way = dict(item.attrs), rng.randrange(5)
    del file[name]
    if way == 0:
        file.create_group(name)
    elif way == 1:
        shape = [rng.choice(NUMBERS) for _ in range(rng.choice([1, 1, 2]))]
        file.create_dataset(name, shape, values.dtype, chunks=(1,) * len(shape))
    elif way == 2:
        file[name] = values.astype(rng.choice(["f4", "u8", "i1", "?", "S3", "c8", "i4,i4"]))
    else:
        file[name] = other_value(values.tolist(), rng) if way == 3 else values[None]
    file[name].attrs.update(attributes)
