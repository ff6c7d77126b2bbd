"""Masks keep their classes, and boxes their labels."""

import io
import tarfile

import datasets
import numpy as np
import pytest
import timm.data
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

import stoker
from tests.support import same
from tests.vision_files import encoded, pictures

CLASSES = pictures(4, 6) % 5
PHOTO = encoded(pictures(4, 6, 3))
WHOLE = v2.CenterCrop((4, 6))


def paletted(indices):
    image = Image.fromarray(indices)
    image.putpalette(pictures(768).tolist())
    return image


MASKS = {
    "palette": (encoded(paletted(CLASSES)), CLASSES),
    "grey": (encoded(CLASSES), CLASSES),
    "16 bits": (encoded(CLASSES * np.uint16(1000)), CLASSES * np.uint16(1000)),
    "1 bit": (encoded(CLASSES > 2), CLASSES > 2),
}


def pairs(root, mask, **options):
    for name, data in {"x": PHOTO, "m": mask}.items():
        (root / name).mkdir(exist_ok=True)
        for number in range(2):
            (root / name / f"{number}.png").write_bytes(data)
    masks = stoker.open(root / "m", {"m": "image"}, **options)
    return stoker.open(root / "x", {"x": "image"}).join(masks)


def shard(root, mask):
    with tarfile.open(root / "a.tar", "w") as archive:
        for name, data in {"0.x": PHOTO, "0.m": mask}.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return root / "a.tar"


def hugging_face(root, mask):
    features = datasets.Features(dict.fromkeys("xm", datasets.Image()))
    return datasets.Dataset.from_dict({"x": [PHOTO], "m": [mask]}, features)


def first_mask(table):
    return next(iter(stoker.DataLoader(table.transform("x", WHOLE, masks="m"))))["m"][0].numpy()


SOURCES = {
    "folders": pairs,
    "RGB": lambda *given: pairs(*given, mode="RGB"),
    "renamed": lambda *given: (
        pairs(*given).select({"x": "x", "z": "m"}).select({"x": "x", "m": "z"})
    ),
    "concat": lambda *given: stoker.concat([pairs(*given), pairs(*given)]).subset([3]),
    "mix": lambda *given: stoker.mix([pairs(*given)] * 2, [1, 1]),
    "paths": lambda root, mask: (
        pairs(root, mask).select("x").join(stoker.open({"m": ["0.png"] * 2}))
    ).decode("m", root=root / "m"),
    "tar": lambda *given: stoker.open(shard(*given)),
    "stream": lambda *given: stoker.stream(shard(*given)).decode(["x", "m"]).shuffle(2),
    "Hugging Face": lambda *given: stoker.open(hugging_face(*given)),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("kind", MASKS)
def test_masks_are_decoded_as_stored(tmp_path, source, kind):
    data, expected = MASKS[kind]
    same(first_mask(SOURCES[source](tmp_path, data)), expected[None])


@pytest.mark.parametrize(
    "step",
    [
        lambda table: table.cache(),
        lambda table: table.cast({"m": "uint8"}),
        lambda table: table.crop(["x", "m"], (4, 6)),
        lambda table: table.map(dict),
        lambda table: table.select({"a": "x", "b": "m"}).map(lambda r: {"x": r["a"], "m": r["b"]}),
    ],
)
def test_masks_that_a_step_has_taken_as_colours_are_refused(tmp_path, step):
    data, expected = MASKS["palette"]
    with pytest.raises(stoker.DataError, match="as colours.*mode='stored'"):
        first_mask(step(pairs(tmp_path, data)))
    same(first_mask(step(pairs(tmp_path, data, mode="stored"))), expected[None])
    same(first_mask(step(pairs(tmp_path, data).decode("m", "stored"))), expected[None])


def test_three_masks_that_a_map_makes_are_no_colours(tmp_path):
    masks = pictures(3, 4, 6) % 2
    table = pairs(tmp_path, PHOTO).select("x").map(lambda row: row | {"m": masks})
    same(first_mask(table), masks)


@pytest.mark.parametrize("as_clips", [False, True])
def test_rows_that_are_pillows_images(as_clips):
    pixels = pictures(4, 6, 3)
    row = {"x": Image.fromarray(pixels), "m": paletted(CLASSES)}
    row = {name: [image] * 2 for name, image in row.items()} if as_clips else row
    table = stoker.open({"i": [0, 1]}).map(lambda _: row)
    found = table.transform("x", v2.RandomHorizontalFlip(1), masks="m")[1]
    found = {name: values[1] for name, values in found.items()} if as_clips else found
    same(found, {"x": pixels.transpose(2, 0, 1)[..., ::-1], "m": CLASSES[None, :, ::-1]})


def test_grey_must_not_merge_the_classes_of_a_palette(tmp_path):
    same(first_mask(pairs(tmp_path, MASKS["grey"][0], mode="L")), CLASSES[None])
    with pytest.raises(stoker.DataError, match="palette.*mode='stored'"):
        first_mask(pairs(tmp_path, MASKS["palette"][0], mode="L"))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("mode", [None, "stored"])
def test_a_tiff_mask_is_turned_as_its_image_is(orientation, mode):
    data = encoded(pictures(4, 6), "TIFF", tiffinfo={274: orientation})
    table = stoker.open({"x": [data], "m": [data]}).decode("x", mode)
    row = table.transform("x", v2.RandomHorizontalFlip(1), masks="m")[0]
    same(row["m"], row["x"][:1])


@pytest.mark.parametrize(
    "recipe",
    [
        {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25},
        {"auto_augment": "original"},
        {"auto_augment": "v0", "interpolation": "random"},
        {"auto_augment": "3a", "train_crop_mode": "rkrc"},
        {"color_jitter": 0.4, "grayscale_prob": 0.5, "gaussian_blur_prob": 0.5},
        {"is_training": False},
    ],
)
def test_timms_recipes_move_masks_and_add_no_class(recipe):
    mask = np.full((40, 40), 3, "u1")
    mask[:, 20:] = 7
    table = stoker.open({"x": [encoded(pictures(40, 40, 3))] * 64, "m": np.tile(mask, (64, 1, 1))})
    transform = timm.data.create_transform(16, **{"is_training": True} | recipe)
    batch = table.transform("x", transform, masks="m")[:]
    assert batch["m"].shape == (64, 16, 16) and batch["m"].dtype == np.uint8
    assert {3, 7} <= set(np.unique(batch["m"])) <= {0, 3, 7}


def test_timms_warps_move_a_mask_as_its_image():
    mask = (pictures(8, 8) > 127).astype("u1").repeat(6, 0).repeat(6, 1)
    names = ["Rotate", "ShearX", "ShearY", "TranslateXRel", "TranslateYRel"]
    augment = timm.data.rand_augment_transform("rand-m9-n2", {"img_mean": (0, 0, 0)}, names)
    table = stoker.open({"x": [encoded(255 * mask)] * 20, "m": np.tile(mask, (20, 1, 1))})
    batch = table.transform("x", augment, masks="m")[:]
    assert ((batch["x"][:, 0] > 127) != batch["m"]).mean() < 0.03 < (batch["m"] != mask).mean()


@pytest.mark.parametrize(
    "part",
    [
        timm.data.auto_augment.augment_and_mix_transform("augmix-m5", {}),
        v1.AugMix(),
        lambda image: image,
    ],
)
def test_a_part_that_takes_only_an_image_is_explained(part):
    masks = pictures(2, 9, 9)
    table = stoker.open({"x": [encoded(pictures(9, 9, 3))] * 2, "m": masks})
    with pytest.raises(TypeError, match="one image alone, so masks.*a .transform of its own"):
        table.transform("x", part, masks="m")
    apart = table.transform("x", part).transform("x", v2.RandomHorizontalFlip(1), masks="m")
    same(apart["m"][:], masks[..., ::-1])


BOXES = [np.float32([[5, 5, 9, 9]]), np.float32([[0, 0, 3, 3], [6, 6, 10, 10]])]
DETECTION = {"x": [encoded(pictures(16, 16, 3))] * 2, "boxes": BOXES, "name": ["a", "b"]}
LABELS = [np.array([9]), np.array([7, 8])]


@pytest.mark.parametrize(
    "labels", [LABELS, [["cat"], ["dog", "eel"]], [{"label": [9]}, {"label": [7, 8]}]]
)
@pytest.mark.parametrize(
    "drop", [v2.SanitizeBoundingBoxes(labels_getter=None), lambda x, boxes: (x, boxes[-1:])]
)
@pytest.mark.parametrize("mapped", [False, True])
def test_boxes_are_not_dropped_without_their_labels(labels, drop, mapped):
    table = stoker.open(DETECTION | {"labels": labels})
    table = table.map(dict) if mapped else table
    table = table.transform("x", v2.Compose([v2.CenterCrop(8), drop]), boxes="boxes")
    with pytest.raises(ValueError, match=r"from 2 to 1, so labels in 'labels'.*labels="):
        list(stoker.DataLoader(table, 2, on_error="replace"))


def test_boxes_are_dropped_with_their_labels_in_a_map():
    def drop_empty(row):
        kept = (row["boxes"][:, 2:] > row["boxes"][:, :2]).all(axis=1)
        return row | {"boxes": row["boxes"][kept], "labels": row["labels"][kept]}

    table = stoker.open(DETECTION | {"labels": LABELS})
    table = table.transform("x", v2.CenterCrop(8), boxes="boxes")
    [batch] = stoker.DataLoader(table.map(drop_empty, ragged=["boxes", "labels"]), 2)
    same(batch["labels"], [torch.tensor([9]), torch.tensor([8])])
    same(batch["boxes"], [torch.tensor([[1.0, 1, 5, 5]]), torch.tensor([[2.0, 2, 6, 6]])])


def test_boxes_without_labels_may_be_dropped():
    transform = v2.Compose([v2.CenterCrop(8), v2.SanitizeBoundingBoxes(labels_getter=None)])
    table = stoker.open(DETECTION | {"id": [0, 1]}).transform("x", transform, boxes="boxes")
    assert table[1]["boxes"].tolist() == [[2, 2, 6, 6]]
