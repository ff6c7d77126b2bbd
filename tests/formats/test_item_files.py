"""Image files, against Pillow and ImageFolder."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets
from torchvision.transforms import v2

import stoker
from tests.formats.helpers import one_batch
from tests.support import same
from tests.vision_files import photo


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("RGB", "JPEG", {}),
        ("L", "JPEG", {"progressive": True}),
        ("CMYK", "JPEG", {}),
        ("RGBA", "PNG", {}),
        ("P", "PNG", {}),
        ("1", "PNG", {}),
        ("RGBA", "WEBP", {}),
        ("RGB", "BMP", {}),
        ("P", "GIF", {}),
        ("RGB", "TIFF", {}),
    ],
)
def test_images_equal_pillows_whatever_their_names(tmp_path, mode, kind, options):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo(37, 21).convert(mode).save(
        path := tmp_path / "a.jpg", kind, **options, **({"exif": exif} if kind == "JPEG" else {})
    )
    expected = torch.from_numpy(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1)
    same(one_batch(stoker.open(tmp_path)), {"image": expected[None]}, atol=2)
    assert len(stoker.open(path.rename(tmp_path / "nameless"))) == 1


def test_class_folders_and_differing_sizes(tmp_path):
    for number, name in enumerate(["c10", "c9", "B", "a [é]"] * 2):
        (tmp_path / name / "deep").mkdir(parents=True, exist_ok=True)
        photo(20 + number, 16).save(
            tmp_path / name / ("deep" * (number > 3)) / f"{number}.JPG", "JPEG"
        )
    (tmp_path / "B" / "Thumbs.db").write_text("no")
    table = stoker.open(tmp_path)
    assert dict(zip(table["_file"], table["label"], strict=True)) == dict(
        datasets.ImageFolder(str(tmp_path)).samples
    )
    with pytest.raises(stoker.DataError, match=r"\.JPG.*Resize"):
        one_batch(table)
    with pytest.raises(stoker.DataError, match=r"\.JPG.*Resize"):
        one_batch(table.transform("image", v2.ToImage()))
    for source in (table, table.cache()):
        assert one_batch(source.transform("image", v2.RandomResizedCrop(8)))["image"].shape == (
            8,
            3,
            8,
            8,
        )
    assert one_batch(table.crop("image", (4, 5)))["image"].shape == (8, 3, 4, 5)
    bad = tmp_path / "B" / "2.JPG"
    bad.write_bytes(bad.read_bytes()[:-20])
    for source in (table, table.transform("image", v2.Resize((8, 8)))):
        with pytest.raises(stoker.DataError, match=r"2\.JPG.*truncated"):
            source[:]
