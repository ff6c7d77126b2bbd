"""Masks keep their classes, and boxes their labels."""

import numpy as np
import pytest
import timm.data
import torch
from support import same
from torchvision import transforms as v1
from torchvision.transforms import v2
from vision_files import encoded, pictures

import stoker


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
    with pytest.raises(ValueError, match=r"from 2 to 1, so labels in 'labels'.*\.map"):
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
