"""albumentations in `transform`, against calls of the same `Compose`."""

import albumentations as A
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2

import stoker
from tests.steps.transform.test_detection import BOXES, assert_in_step, painted
from tests.support import check_loading, numbers, same
from tests.vision_files import encoded, paletted, textured

IMAGES = [textured(20 + n, 14, n) for n in range(8)]
MASKS = [np.asarray(image)[..., 0] % 5 for image in IMAGES]


@pytest.fixture
def table():
    masks = [encoded(paletted(each)) for each in MASKS]
    return stoker.open({"image": list(map(encoded, IMAGES)), "mask": masks, "n": np.arange(8)})


@pytest.mark.parametrize("last", [[], [ToTensorV2()], [ToTensorV2(transpose_mask=True)]])
def test_values_are_those_of_a_call_with_the_channels_first(table, last):
    steps = [A.Resize(3, 9), A.HorizontalFlip(p=1), A.Normalize()]
    table = table.transform("image", A.Compose(steps + last), masks="mask")
    expected = [
        A.Compose(steps)(image=np.asarray(x), mask=y) for x, y in zip(IMAGES, MASKS, strict=True)
    ]
    loader = stoker.DataLoader(table, 8)
    for [batch] in (loader, loader, stoker.DataLoader(table.cache(), 8)):
        same(batch["image"].numpy(), np.stack([x["image"].transpose(2, 0, 1) for x in expected]))
        same(batch["mask"].numpy(), np.stack([x["mask"][None] for x in expected]))


@pytest.mark.parametrize("last", [[], [ToTensorV2()]])
@pytest.mark.parametrize("shape", [(6, 8), (1, 6, 8), (3, 6, 8), (6, 6, 8)])
@pytest.mark.parametrize("dtype", ["i8", "?"])
def test_arrays_of_any_channels_and_several_fields(shape, dtype, last):
    x, y = numbers(2, *shape), (numbers(2, *shape) % 3).astype(dtype)
    flip = A.Compose([A.HorizontalFlip(p=1), *last], strict=True)
    table = stoker.open({"a": x, "b": x + 1, "c": y, "d": y[::-1]})
    batch = table.transform(["a", "b"], flip, masks=["c", "d"])[:]
    if last and len(shape) == 2:  # it adds the axis of channels to images
        batch |= {name: batch[name].squeeze(1) for name in "ab"}
    same(batch, {name: values[..., ::-1] for name, values in table[:].items()})
    if len(shape) == 3:
        moved = stoker.open({"a": np.moveaxis(x, 1, -1)}).transform("a", flip, channels_last=True)
        same(moved["a"][:], x[..., ::-1])


def test_a_seed_replays_each_row_wherever_it_runs(table):
    steps = [A.RandomCrop(8, 8), A.OneOf([A.GaussNoise(p=1), A.ColorJitter(p=1)], p=1)]
    compose = A.Compose(steps)
    generator, state = compose.random_generator, compose.py_random.getstate()
    table = (
        table.subset([0] * 8)
        .select(["image"])
        .join({"n": np.arange(8)})
        .transform("image", compose)
    )

    def rows(size=2, epochs=1, seed=0, **options):
        loader = stoker.DataLoader(table, size, True, seed=seed, **options)
        *_, batches = (list(loader) for _ in range(epochs))
        pairs = (zip(batch["n"].tolist(), batch["image"], strict=True) for batch in batches)
        return {n: image.numpy().tobytes() for pair in pairs for n, image in pair}

    expected = rows()
    assert len({*expected.values(), *rows(epochs=2).values(), *rows(seed=1).values()}) == 24
    assert rows(3) == rows(num_workers=2) == rows(num_workers=2, worker_method="thread") == expected
    ranks = [rows(rank=rank, world_size=2, shard="exact") for rank in (0, 1)]
    assert ranks[0] | ranks[1] == expected
    assert compose.random_generator is generator and compose.py_random.getstate() == state
    check_loading(table, lambda batch: batch["n"].tolist())
    with pytest.raises(ValueError, match="freeze"):
        table.cache()


def test_pytorchs_workers_do_not_repeat_draws(table):
    table = table.subset([0] * 8).transform("image", A.Compose([A.GaussNoise(p=1)], seed=1))
    loader = torch.utils.data.DataLoader(table.select(["image"]), 1, num_workers=2)
    assert len({batch["image"].numpy().tobytes() for _ in range(2) for batch in loader}) == 16


@pytest.mark.parametrize("form", ["pascal_voc", "coco", "yolo"])
@pytest.mark.parametrize("label_fields", [None, ["class_labels"]])
def test_boxes_labels_and_masks_stay_in_step(form, label_fields):
    options = A.BboxParams(form, label_fields, min_area=2)
    compose = A.Compose([A.RandomCrop(20, 22), A.HorizontalFlip(), ToTensorV2()], options)
    table = painted(60).transform("image", compose, False, "masks", "boxes", ["labels", "names"])
    [batch] = stoker.DataLoader(table, 60, seed=0)
    assert_in_step(batch | {"boxes": [each.round() for each in batch["boxes"]]})
    assert options.format == form


def test_rows_without_boxes_and_boxes_of_another_format():
    compose = A.Compose([A.Resize(15, 20)], A.BboxParams("yolo", ["y"]))
    rows = {"x": np.zeros((3, 3, 30, 40), "u1"), "y": [np.arange(n) for n in (0, 3, 3)]}
    table = stoker.open(rows | {"boxes": [BOXES[:0], BOXES, BOXES / 40]})
    table = table.transform("x", compose, boxes="boxes", labels="y")
    same([table[0]["boxes"], table[0]["y"]], [BOXES[:0], np.arange(0)])
    assert table[1]["boxes"] == pytest.approx(BOXES / 2)
    with pytest.raises(stoker.DataError, match=r"row 2.*\[x1, y1, x2, y2\] in pixels"):
        table[2]
    with pytest.raises(ValueError, match="bbox_params"):
        table.transform("x", A.Compose([A.NoOp()]), boxes="boxes")


def test_a_transform_that_writes_to_its_image_spoils_nothing_kept(table):
    def brighten(image, **_):
        image += 1
        return image

    compose = A.Compose([A.Lambda(image=brighten), A.CenterCrop(4, 4)])
    loader = stoker.DataLoader(table.select(["image"]).transform("image", compose), 8)
    same(list(loader), list(loader))
    same(list(loader), list(loader))


def test_each_frame_of_a_window_is_an_image_with_the_same_draw():
    windows = stoker.open({"x": np.tile(numbers(3, 8, 12, dtype="u1"), (9, 1, 1, 1))}).window(
        {"x": [0, 1]}
    )
    frames = windows.transform("x", A.Compose([A.RandomCrop(2, 5)]))[:]["x"]
    assert frames.shape == (8, 2, 3, 2, 5) and len({each.tobytes() for each in frames}) > 1
    same(frames[:, 0], frames[:, 1])


class Relabel(A.NoOp):
    def apply_to_bboxes(self, bboxes, **_):
        bboxes[bboxes[:, 4] == 100, 4] = 7
        return bboxes


@pytest.mark.parametrize("label_fields", [None, ["labels"], ["classes"]])
def test_parts_see_and_change_the_real_labels(label_fields):
    compose = A.Compose([Relabel(p=1)], A.BboxParams("pascal_voc", label_fields), strict=True)
    table = painted(1).select(["image", "boxes"]).join({"labels": [np.array([2**40 + 1, 100, 3])]})
    row = table.transform("image", compose, boxes="boxes", labels="labels")[0]
    assert row["labels"].tolist() == [2**40 + 1, 7, 3] and compose.strict


def test_a_part_that_draws_from_numpy_is_seeded_for_each_row_too(table):
    noise = A.Lambda(image=lambda image, **_: image + np.random.randint(99, dtype="u1"))
    table = table.select(["image"]).transform("image", A.Compose([A.CenterCrop(2, 2), noise]))
    same(*(torch.cat([x["image"] for x in stoker.DataLoader(table, n, seed=0)]) for n in (2, 8)))


def test_a_subclass_that_takes_the_image_by_position_is_a_function(table):
    class Wrapped(A.Compose):
        def __call__(self, image):
            return super().__call__(image=np.asarray(image))["image"]

    assert table.transform("image", Wrapped([A.Resize(4, 5)]))[0]["image"].shape == (4, 5, 3)
