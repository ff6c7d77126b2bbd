"""Crops that are filled with zeros, and crops around the foreground, by each way of reading."""

import numpy as np
import pytest

import stoker
from stoker.media.volume.nifti import Nifti
from tests.media.files import write_volume
from tests.support import numbers, same

WAYS = ["nifti", "cast", "npz", "map", "cache"]


def table_of(folder, way, images, masks):
    for number, (image, mask) in enumerate(zip(images, masks, strict=True)):
        write_volume(folder / f"x/{number}.nii", image)
        write_volume(folder / f"mask/{number}.nii.gz", mask)
        np.savez(folder / f"{number}.npz", x=image, mask=mask)
    if way == "npz":
        return stoker.open(folder / "*.npz", rows="file", ragged=["x", "mask"])
    x, mask = (stoker.open(folder / name, {name: "data"}, ragged=name) for name in ("x", "mask"))
    table = x.join(mask)
    changes = {"cast": lambda: table.cast({"x": "f4"}), "map": lambda: table.map(dict)}
    return (changes | {"cache": table.cache}).get(way, lambda: table)()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("options", [{"count": 3}, {"stride": 3}, {"around": "mask"}])
def test_short_rows_are_filled_at_their_end(tmp_path, way, options):
    images = [1 + numbers(*shape) for shape in ((6, 7, 8), (2, 7, 3), (4, 4, 4))]
    table = table_of(tmp_path, way, images, [np.ones(each.shape, "u1") for each in images])
    table = table.cache() if way == "map" and "stride" in options else table
    crops = table.crop(["x", "mask"], (4, 4, 4), edge="zero", **options)
    batch = crops.select([..., "_origin", "_index"])[:]
    assert set(batch["_index"]) == {0, 1, 2}
    for crop, mask, origin, row in zip(*batch.values(), strict=True):
        same(crop, np.pad(images[row], (0, 4))[*map(slice, origin, origin + 4)])
        same(mask, (crop > 0).astype("u1"))
        assert mask.sum() == np.minimum(images[row].shape, 4).prod()
    with pytest.raises(stoker.DataError, match="larger than.*edge='zero'"):
        table.crop("x", (4, 4, 4))[:]


@pytest.mark.parametrize("way", WAYS)
def test_the_share_of_crops_holds_the_foreground_anywhere_in_them(tmp_path, way):
    masks = np.zeros((2, 30, 30, 30), "u1")
    masks[0, 0, 15, 29] = 7
    table = table_of(tmp_path, way, [numbers(30, 30, 30)] * 2, masks)
    for share, least, most in ((1, 200, 200), (0.5, 75, 125), (0, 0, 2)):
        crops = table.crop(["x", "mask"], (4, 4, 4), count=200, around="mask", share=share)
        found, empty = stoker.DataLoader(crops.select([..., "_origin"]), 200, seed=0)
        hits = found["mask"].nonzero()[:, 1:]
        assert least <= len(hits) <= most
        assert not share or hits.unique(dim=0).tolist() == [[0, n, 3] for n in range(4)]
        assert len(empty["_origin"].unique(dim=0)) > 190


def test_each_part_of_a_large_foreground_gets_its_share():
    mask = np.zeros((1, 2, 200, 200), bool)
    mask[0, 0, :60, :100] = mask[0, 1, 180:, 100:] = True
    table = stoker.open({"x": numbers(1, 200, 200), "mask": mask})
    batch = table.crop("x", (1, 1), count=1000, around="mask").select(["_origin"])[:]
    rows, columns = batch["_origin"].T
    assert mask[0].any(0)[rows, columns].all() and len(set(columns)) > 150
    assert 200 < (rows >= 180).sum() < 300


def test_a_mask_is_searched_once_until_its_file_changes(tmp_path, monkeypatch):
    mask = np.zeros((9, 9, 9), "u1")
    mask[1, 2, 3] = 1
    table = table_of(tmp_path, "nifti", [numbers(9, 9, 9)], [mask])
    crops = table.crop("x", (1, 1, 1), around="mask").select(["x", "_origin"])
    calls, decompress = [], Nifti.decompress
    monkeypatch.setattr(Nifti, "decompress", lambda *a: calls.append(a) or decompress(*a))
    assert [crops[0]["_origin"].tolist() for _ in range(2)] == [[1, 2, 3]] * 2 and len(calls) == 1
    write_volume(tmp_path / "mask/0.nii.gz", mask.T)
    assert crops[0]["_origin"].tolist() == [3, 2, 1]


def test_a_mask_is_made_of_numbers():
    with pytest.raises(stoker.DataError, match="mask of numbers"):
        stoker.open({"x": np.array([["a", "b"]])}).crop("x", 1, around="x")


@pytest.mark.parametrize(
    "options",
    [{"edge": "repeat"}, {"share": 0.5}, {"around": "x", "share": 2}, {"around": "x", "stride": 1}],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match="|".join(options)):
        stoker.open({"x": numbers(2, 4)}).crop("x", 2, **options)
