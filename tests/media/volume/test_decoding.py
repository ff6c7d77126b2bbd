"""Volumes and their affines equal nibabel's."""

import gzip

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import stoker
from stoker.media.item_cache import ItemCache
from stoker.media.volume.nifti import Nifti
from tests.media.files import read_volume, write_volume
from tests.support import numbers, same


@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=5),
    st.sampled_from(["u1", "i2", ">i2", "u2", "i4", "f4", ">f4", "f8", "c8"]),
    st.sampled_from([None, (0.3, -1024), (2, 0), (1, 5)]),
    st.sampled_from([nibabel.Nifti1Image, nibabel.Nifti2Image]),
    st.sampled_from([".nii", ".nii.gz", ".nii.bz2"]),
    st.data(),
)
def test_volumes_and_crops_are_nibabels(tmp_path_factory, shape, dtype, scale, kind, suffix, data):
    path = tmp_path_factory.mktemp("volume") / f"a{suffix}"
    expected = read_volume(write_volume(path, numbers(*shape, dtype=dtype), None, kind, scale))
    axes = data.draw(st.integers(1, len(shape)))
    size = [data.draw(st.integers(1, length)) for length in shape[-axes:]]
    for table in (stoker.open(path), stoker.open({"data": [path.read_bytes()]}).decode("data")):
        same(table[0]["data"], expected)
        crops = table.crop("data", size, count=3).select([..., "_origin"])[:]
        for crop, origin in zip(crops["data"], crops["_origin"], strict=True):
            same(crop, expected[..., *map(slice, origin, origin + size)])


@given(st.integers(0, 1000), st.sampled_from([(0, 0), (1, 0), (1, 2), (0, 4)]), st.booleans())
def test_the_affine_is_nibabels(tmp_path_factory, seed, codes, is_mirrored):
    affine = np.eye(4)
    turn = Rotation.random(random_state=seed).as_matrix() if seed else np.diag([1, -1, -1])
    affine[:3] = np.c_[turn * (0.5, 2, -3 if is_mirrored else 3), (seed, -7, 9)]
    image = nibabel.Nifti1Image(numbers(3, 4, 5), None)
    image.set_qform(affine, codes[0], update_affine=False)
    image.set_sform(affine * 2 - np.diag([0, 0, 0, 1]), codes[1], update_affine=False)
    nibabel.save(image, path := tmp_path_factory.mktemp("volume") / "a.nii.gz")
    found = stoker.open(path, {"affine": "@affine"})[0]["affine"]
    np.testing.assert_allclose(found, nibabel.load(path).affine, atol=1e-6)


def test_a_volume_is_decompressed_once_for_its_crops_and_kept_as_stored(tmp_path, monkeypatch):
    path = write_volume(tmp_path / "a.nii.gz", numbers(50, 50, 40, dtype="i2"), scale=(0.5, 1))
    calls, decompress = [], Nifti.decompress
    monkeypatch.setattr(Nifti, "decompress", lambda *a: calls.append(a) or decompress(*a))
    loader = stoker.DataLoader(stoker.open(path).crop("data", (4, 4, 4), count=8), 8, seed=0)
    first = list(loader)
    loader.set_epoch(0)
    same(list(loader), first)
    assert len(calls) == 1 and 200_000 < ItemCache.of(loader.dataset).used < 210_000


def test_the_affine_takes_only_the_header(server):
    path = write_volume(server.folder / "a.nii", np.ones((128, 128, 64), "f4"))
    table = stoker.open(f"{server.url}/a.nii", "@affine", storage_options=server.options)
    same(table[0]["@affine"], np.eye(4))
    assert server.sent < path.stat().st_size / 10


def test_types_must_agree_unless_one_is_given(tmp_path):
    write_volume(tmp_path / "a.nii", numbers(2, 3, 4, dtype="i2"))
    scaled = write_volume(tmp_path / "b.nii.gz", numbers(2, 3, 4, dtype="i2"), scale=(-0.5, 0))
    with pytest.raises(stoker.DataError, match="b.nii.gz.*float64.*int16.*dtype='float32'"):
        stoker.open(tmp_path)[1]
    table = stoker.open(tmp_path, format="nifti", dtype="float32")
    same(table[:]["data"][1], read_volume(scaled).astype("f4"))
    with pytest.raises(stoker.DataError, match="b.nii.gz.*uint8"):
        stoker.open({"x": [str(scaled)]}).decode("x", dtype="uint8")[0]


def test_a_volume_with_fewer_axes_gets_none_added(tmp_path):
    write_volume(tmp_path / "a.nii", numbers(2, 3, 4, 2))
    write_volume(tmp_path / "b.nii", numbers(2, 3, 4))
    with pytest.raises(stoker.DataError, match="b.nii.*open the two kinds apart"):
        stoker.open(tmp_path)[1]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: gzip.compress(data[:-1]), "truncated"),
        (lambda data: gzip.compress(data)[:-30], "truncated"),
        (lambda data: gzip.compress(data)[:-8] + bytes(8), "damaged"),
        (lambda data: gzip.compress(data[:42] + b"\xff\x7f" * 3 + data[48:]), "over the limit"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_bad_volume_is_named(tmp_path, damage, words):
    good = write_volume(tmp_path / "a.nii", numbers(8, 9, 10))
    (tmp_path / "b.nii").write_bytes(damage(good.read_bytes()))
    with pytest.raises(stoker.DataError, match=f"b.nii, row 0, field 'data'.*{words}"):
        stoker.open(tmp_path).crop("data", (2, 2, 2))[:]


def test_a_gzip_file_of_many_streams_is_read_whole(tmp_path):
    data = write_volume(tmp_path / "a.nii", voxels := numbers(8, 9, 10)).read_bytes()
    (path := tmp_path / "b.nii.gz").write_bytes(gzip.compress(data[:99]) + gzip.compress(data[99:]))
    same(stoker.open(path)[0]["data"], voxels)
