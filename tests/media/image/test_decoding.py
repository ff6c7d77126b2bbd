"""Images as people store them, in each mode."""

import io
import tarfile

import datasets
import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageFile
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

import stoker
from tests.support import same
from tests.vision_files import encoded, paletted, pictures, planes, put, textured

DEEP = np.arange(5 * 6 * 13, dtype="u2").reshape(5, 6, 13) * 150


def tiff(array, **options):
    tifffile.imwrite(file := io.BytesIO(), array, **options)
    return file.getvalue()


GREY = pictures(5, 6)
STORED = {
    "grey16.png": (encoded(DEEP[..., 0]), planes(DEEP[..., 0]), "16-bit"),
    "rgb16.png": (imagecodecs.png_encode(DEEP[..., :3].copy()), planes(DEEP[..., :3]), "16-bit"),
    "palette.png": (encoded(paletted(GREY)), GREY[None], "palette"),
    "palette.gif": (encoded(paletted(GREY), "GIF", optimize=False), GREY[None], "palette"),
    "alpha.png": (encoded(pictures(5, 6, 4)), planes(pictures(5, 6, 4)), "alpha"),
    "float.tif": (tiff(GREY / np.float32(999)), GREY[None] / np.float32(999), "floats"),
    "big.tif": (tiff(DEEP[..., 0], byteorder=">"), planes(DEEP[..., 0]), "16-bit"),
    "bands.tif": (
        tiff(DEEP, photometric="minisblack", planarconfig="contig"),
        planes(DEEP),
        "bands",
    ),
    "planar.tif": (
        tiff(planes(DEEP), photometric="minisblack", planarconfig="separate"),
        planes(DEEP),
        "bands|16",
    ),
    "pages.tif": (tiff(pictures(6, 5, 7), compression="lzw"), pictures(6, 1, 5, 7), "pages"),
}


@pytest.mark.parametrize("name", STORED)
def test_stored_keeps_what_rgb_tells_of_losing(tmp_path, caplog, name):
    data, expected, loss = STORED[name]
    path = put(tmp_path / name, data)
    table = stoker.open(path, mode="stored")
    assert table.fields["image"].dtype == expected.dtype and not caplog.text
    for _ in range(2):  # the second time it is kept
        same(found := table[0]["image"], expected)
        found[...] = 0
    same(stoker.open({"x": [data]}).decode("x", "stored")["x"][:], expected[None])
    if loss in ("palette", "alpha"):
        same(stoker.open(path)[0]["image"], planes(Image.open(path).convert("RGB")))
        told = caplog.text
    else:
        with pytest.raises(stoker.DataError, match="'RGB'") as raised:
            stoker.open(path)[0]
        told = str(raised.value)
    assert (
        name in told and "mode='stored'" in told and any(word in told for word in loss.split("|"))
    )


DEEP_FILES = {
    "grey16.png": STORED["grey16.png"][0],
    "grey16.pgm": encoded(DEEP[..., 0], "PPM"),
    "float.tif": STORED["float.tif"][0],
    "pages.tif": STORED["pages.tif"][0],
    "frames.webp": encoded(GREY, "WEBP", save_all=True, append_images=[Image.fromarray(~GREY)]),
}


class Opened(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return v1.functional.pil_to_tensor(Image.open(self.paths[index]).convert("RGB")), 0


@pytest.mark.parametrize("name", DEEP_FILES)
def test_deep_images_need_a_mode_wherever_they_are_but_not_in_a_dataset(tmp_path, name):
    files = [encoded(GREY), DEEP_FILES[name]]  # the first shows nothing of it
    paths = [
        put(tmp_path / "all" / "cat" / n, d) for n, d in zip(["0.png", name], files, strict=True)
    ]
    expected = planes(Image.open(paths[1]).convert("RGB"))
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for number, path in enumerate(paths):
            archive.add(path, f"{number}.image")
    features = datasets.Features({"image": datasets.Image()})
    hub = datasets.Dataset.from_dict({"image": files}, features)
    for opened in (
        lambda mode: stoker.open(tmp_path / "all", "image", mode=mode),
        lambda mode: stoker.open(hub, mode=mode),
        lambda mode: stoker.open(tmp_path / "a.tar").decode("image", mode),
        lambda mode: stoker.stream(tmp_path / "a.tar").decode("image", mode),
        lambda mode: stoker.open({"image": list(map(str, paths))}).decode("image", mode),
    ):
        for step in (lambda table: table, lambda t: t.transform("image", v1.PILToTensor())):
            with pytest.raises(stoker.DataError, match="mode='stored'.*mode='RGB'"):
                list(stoker.DataLoader(step(opened(None))))
            same(list(stoker.DataLoader(step(opened("RGB"))))[1]["image"][0].numpy(), expected)
    with pytest.raises(stoker.DataError, match="mode='stored'.*mode='RGB'"):
        stoker.open({"x": files}).transform("x", v1.PILToTensor())[1]
    for dataset in (ImageFolder(tmp_path / "all", v1.PILToTensor()), Opened(paths)):
        same(list(stoker.DataLoader(dataset)), list(torch.utils.data.DataLoader(dataset)))


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_truncated_image_is_read_only_if_pillow_is_told_to(tmp_path, monkeypatch, kind):
    data = encoded(textured(60, 90), kind)
    path = put(tmp_path / "cat" / f"0.{kind}", data[: len(data) * 3 // 4])
    with pytest.raises(stoker.DataError, match="truncated"):
        stoker.open(tmp_path)[0]
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    same(stoker.open(tmp_path)[0]["image"], planes(Image.open(path).convert("RGB")))


def test_images_of_many_sizes_as_a_list(tmp_path):
    images = [pictures(side, side, 3) for side in (8, 12)]
    for number, image in enumerate(images):
        put(tmp_path / f"{number}.png", encoded(image))
    listed = stoker.open({"id": [0, 1]}).map(lambda row: {"image": f"{row['id']}.png"})
    with pytest.raises(stoker.DataError, match="ragged=True to .decode"):
        list(stoker.DataLoader(listed.decode("image", root=tmp_path), 2))
    expected = [torch.tensor(planes(image)) for image in images]
    for table in (
        listed.decode("image", root=tmp_path, ragged=True),
        stoker.open(tmp_path, ragged="image"),
    ):
        for each in (table, table.transform("image", v1.PILToTensor())):
            same(next(iter(stoker.DataLoader(each, 2)))["image"], expected)
        [batch] = stoker.DataLoader(table.transform("image", v1.CenterCrop(4)), 2)
        assert batch["image"].shape == (2, 3, 4, 4)


def test_stored_images_of_another_kind_are_an_error(tmp_path):
    put(tmp_path / "0.png", encoded(GREY))
    put(tmp_path / "1.png", STORED["grey16.png"][0])
    with pytest.raises(stoker.DataError, match=r"1\.png.*uint16.*uint8"):
        stoker.open(tmp_path, mode="stored")[:]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP"])
@pytest.mark.parametrize("saved", ["RGB", "L"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_modes_are_pillows(caplog, kind, saved, mode):
    data = encoded(textured(40, 30).convert(saved), kind)
    found = stoker.open({"x": [data]}).decode("x", mode)[0]["x"]
    same(found, planes(Image.open(io.BytesIO(data)).convert(mode)))
    assert not caplog.text


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("JPEG", "L", {"progressive": True, "optimize": True}),
        ("JPEG", "RGB", {"optimize": True}),
        ("PNG", "1", {"optimize": True}),
        ("GIF", "L", {}),
        ("WEBP", "L", {"quality": 0, "method": 0}),
        ("WEBP", "L", {"lossless": True, "method": 0}),
        ("TIFF", "1", {"compression": "tiff_lzw", "strip_size": 1 << 30}),
        ("TIFF", "1", {"compression": "tiff_adobe_deflate", "strip_size": 1 << 30}),
        ("WEBP", "L", {"method": 0, "append_images": [Image.new("L", (2100, 2100), 9)]}),
        ("TIFF", "1", {"compression": "group4"}),
        ("TIFF", "L", {"compression": "jpeg"}),
    ],
)
def test_a_large_image_of_one_colour_has_bytes_enough(tmp_path, kind, mode, options):
    Image.new(mode, (2100, 2100)).save(path := tmp_path / f"a.{kind.lower()}", **options)
    assert stoker.open(path, mode="L")[0]["image"].shape == (1, 2100, 2100)


@pytest.mark.parametrize("mode", ["RGB", "stored"])
def test_a_jpeg_that_claims_more_than_its_bytes_can_hold_is_refused(tmp_path, monkeypatch, mode):
    Image.new("RGB", (8, 8)).save(path := tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes().replace(b"\x08\0\x08\0\x08", b"\x08\x08\x34\x08\x34"))
    with pytest.raises(stoker.DataError, match="a.jpg.*cannot hold the 2,100 x 2,100 pixels"):
        stoker.open(path, mode=mode)[0]
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert stoker.open(path, mode=mode)[0]["image"].shape == (3, 2100, 2100)
