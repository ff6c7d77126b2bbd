"""torchvision's recipe for detection, and labels that stay with their boxes."""

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision import tv_tensors
from torchvision.transforms import v2

import stoker
from tests.archives import write_coco
from tests.support import check_loading, same
from tests.vision_files import encoded, textured

BOXES = np.array([[2, 2, 10, 12], [14, 4, 26, 16], [30, 18, 38, 28]], "f4")
WAYS = [{}, {"optimize": False}, {"num_workers": 1}]


def painted(count):
    """Rows whose boxes are filled with their labels, in the image and each in a mask."""
    masks = np.zeros((3, 30, 40), "u1")
    for mask, (x1, y1, x2, y2) in zip(masks, BOXES.astype(int), strict=True):
        mask[y1:y2, x1:x2] = 1
    image = (masks * np.array([50, 100, 150], "u1")[:, None, None]).sum(0, "u1")
    row = {"image": encoded(np.dstack([image] * 3)), "boxes": BOXES, "masks": masks}
    row |= {"labels": np.array([50, 100, 150]), "names": ["n50", "n100", "n150"]}
    columns = {name: [value] * count for name, value in row.items()}
    return stoker.open(columns).decode("image", ragged=True)


def geometry(*others):
    steps = [v2.RandomZoomOut(), v2.RandomIoUCrop(), v2.RandomHorizontalFlip(), *others]
    return v2.Compose([v2.ToImage(), *steps, v2.SanitizeBoundingBoxes()])


def assert_in_step(batch):
    for row, boxes in enumerate(batch["boxes"]):
        image, labels = batch["image"][row], batch["labels"][row].tolist()
        assert [f"n{label}" for label in labels] == list(batch["names"][row])
        for at, (x1, y1, x2, y2) in enumerate(boxes.int().tolist()):
            assert image[:, y1:y2, x1:x2].unique().tolist() == [labels[at]]
            assert (image == labels[at]).sum() == 3 * (x2 - x1) * (y2 - y1)
            if "masks" in batch:
                same(batch["masks"][row][at].bool(), image[0] == labels[at])
        assert len(boxes) == len(labels) == len(batch.get("masks", batch["boxes"])[row])
    assert {2, 3} <= {len(each) for each in batch["labels"]}


@pytest.mark.parametrize("options", WAYS)
@pytest.mark.parametrize("masks", [[], ["masks"]])
@pytest.mark.parametrize(
    "others",
    [[], [lambda *x: x], [v2.RandomApply([v2.SanitizeBoundingBoxes(), v2.RandomVerticalFlip()])]],
)
def test_all_fields_of_a_box_stay_with_it(options, masks, others):
    table = painted(40).select(["image", "boxes", "labels", "names", *masks])
    table = table.transform("image", geometry(*others), False, masks, "boxes", ["labels", "names"])
    [batch] = loader = stoker.DataLoader(table, 40, seed=0, **options)
    assert_in_step(batch)
    is_known = not masks and all(isinstance(each, v2.Transform) for each in others)
    assert ("Python" not in loader.explain()) == (is_known and "optimize" not in options)


@pytest.mark.parametrize(
    "transform",
    [v2.RandomZoomOut(), v2.RandomIoUCrop(), v2.RandomIoUCrop(0.1, 0.6, sampler_options=[0.3, 1])],
)
def test_the_distribution_is_torchvisions(transform):
    table = painted(600).select(["image", "boxes"]).transform("image", transform, boxes="boxes")

    def numbers(optimize):
        [batch] = stoker.DataLoader(table, 600, seed=0, optimize=optimize)
        sizes = np.array([image.shape[1:] for image in batch["image"]])
        return np.column_stack([sizes, torch.stack(list(batch["boxes"])).flatten(1)])

    assert stats.ks_2samp(numbers(True), numbers(False)).pvalue.min() > 1e-3


@pytest.mark.parametrize("first", [v2.Identity(), v2.ToImage()])
def test_photometric_distortion_gives_what_torchvision_may(first):
    image, factors = textured(9, 7), [(x, x) for x in (1.2, 0.6, 1.4, 0.1)]
    distort = v2.Compose([first, v2.RandomPhotometricDistort(*factors), v2.ToImage()])
    torch.manual_seed(0)
    theirs = torch.stack([distort(image) for _ in range(3000)]).flatten(1).float()
    table = stoker.open({"x": [encoded(image)] * 1000}).transform("x", distort)
    [batch] = loader = stoker.DataLoader(table, 1000, seed=0)
    ours = batch["x"].flatten(1).float()
    assert "Python" not in loader.explain()
    assert torch.cdist(ours, theirs, torch.inf).min(1).values.max() <= 4 * isinstance(
        first, v2.ToImage
    )
    assert stats.ks_2samp(ours[:, ::40], theirs[:, ::40]).pvalue.min() > 1e-4


@pytest.mark.parametrize("dtype", ["f4", "i8"])
@pytest.mark.parametrize("steps", [[], [v2.ClampBoundingBoxes()]])
def test_sanitizing_drops_what_torchvision_drops(dtype, steps):
    boxes = np.random.default_rng(0).uniform(-2, 12, (9, 40, 4)).astype(dtype)
    transform = v2.Compose([*steps, v2.SanitizeBoundingBoxes(2, 6)])
    rows = {"x": np.zeros((9, 3, 8, 10), "u1"), "boxes": boxes, "y": np.tile(np.arange(40), (9, 1))}
    [batch] = stoker.DataLoader(
        stoker.open(rows).transform("x", transform, boxes="boxes", labels="y"), 9
    )
    for row, each in enumerate(boxes):
        given = tv_tensors.BoundingBoxes(each, format="XYXY", canvas_size=(8, 10))
        expected = transform({"boxes": given, "labels": torch.arange(40)})
        same([batch["boxes"][row], batch["y"][row]], [expected["boxes"].data, expected["labels"]])


@pytest.mark.parametrize("options", WAYS)
@pytest.mark.parametrize("labels", [(), "labels"])
def test_the_recipe_on_coco_keeps_all_of_its_fields_in_step(tmp_path, options, labels):
    coco = stoker.open(
        write_coco(tmp_path, 24), format="coco", root=tmp_path / "images", ragged="image"
    )
    recipe = v2.Compose(
        [v2.RandomPhotometricDistort(), geometry(), v2.ToDtype(torch.float32, True)]
    )
    table = coco.transform("image", recipe, boxes="boxes", labels=labels)
    table = table.transform("image", v2.SanitizeBoundingBoxes(4), boxes="boxes")
    [batch], [before] = stoker.DataLoader(table, 24, seed=0, **options), stoker.DataLoader(coco, 24)

    def objects(batch, row):
        return set(
            zip(*(batch[n][row].tolist() for n in ("area", "labels", "iscrowd")), strict=True)
        )

    for row in range(24):
        assert objects(batch, row) <= objects(before, row)
        assert batch["boxes"][row].shape == (len(objects(batch, row)), 4)
    assert 0 < sum(map(len, batch["boxes"])) < sum(map(len, before["boxes"]))
    assert table.fields["labels"].names[7] == "owl" and batch["labels"][0].dtype == torch.int64
    if not options:
        check_loading(table, lambda batch: batch["image_id"].tolist())


def test_a_function_gets_the_labels_and_its_boxes_stay_boxes():
    def without_small(image, boxes, labels):
        return image, boxes[labels > 50], labels[labels > 50] + 1

    steps = v2.Compose([without_small, v2.RandomHorizontalFlip(1)])
    table = painted(2).select(["image", "boxes", "labels"])
    row = table.transform("image", steps, boxes="boxes", labels="labels")[0]
    assert row["boxes"].tolist() == [[14, 4, 26, 16], [2, 18, 10, 28]]
    assert row["labels"].tolist() == [101, 151]


def test_labels_never_fall_out_of_step():
    crop = v2.Compose([v2.CenterCrop(14), v2.SanitizeBoundingBoxes()])
    table = painted(2).select(["image", "boxes", "labels", "names"])
    for named in ((), "labels"):
        with pytest.raises(ValueError, match="would no longer match.*labels="):
            table.transform("image", crop, boxes="boxes", labels=named)[0]
    with pytest.raises(ValueError, match="another number of labels"):
        table.transform("image", lambda x, b, y: (x, b[:1], y), boxes="boxes", labels="labels")
    with pytest.raises(ValueError, match="one field in boxes="):
        table.transform("image", crop, labels="labels")
    odd = table.join({"captions": [["a"], ["b", "c", "d"]]})
    row = odd.transform("image", crop, boxes="boxes", labels=["labels", "names"])[1]
    assert (row["names"], row["captions"]) == (["n100"], ["b", "c", "d"])
    with pytest.raises(stoker.DataError, match="row 0, field 'captions'.*each of its 3 boxes"):
        odd.transform("image", crop, boxes="boxes", labels="captions")[0]


@pytest.mark.parametrize("options", WAYS[:2])
def test_a_map_of_classes_is_not_dropped_with_a_lone_box(options):
    rows = {"x": np.ones((2, 3, 6, 6), "u1"), "mask": np.ones((2, 1, 6, 6), "u1")}
    table = stoker.open(rows | {"boxes": np.zeros((2, 1, 4), "f4")})
    table = table.transform("x", v2.SanitizeBoundingBoxes(), masks="mask", boxes="boxes")
    [batch] = stoker.DataLoader(table, 2, **options)
    assert batch["mask"].shape == (2, 1, 6, 6) and batch["boxes"][0].shape == (0, 4)


def test_images_stay_a_list_unless_python_gives_them_one_size(tmp_path):
    coco = stoker.open(
        write_coco(tmp_path), ["image"], format="coco", root=tmp_path / "images", ragged="image"
    )
    [batch] = stoker.DataLoader(coco.transform("image", lambda image: image.rotate(9)), 12)
    assert isinstance(batch["image"], list)
    [batch] = stoker.DataLoader(coco.transform("image", lambda image: image.resize((5, 4))), 12)
    assert batch["image"].shape == (12, 3, 4, 5)


@pytest.mark.parametrize("optimize", [True, False])
def test_sanitizing_does_not_hide_that_a_function_has_dropped_boxes_alone(tmp_path, optimize):
    coco = stoker.open(
        write_coco(tmp_path), format="coco", root=tmp_path / "images", ragged="image"
    )
    steps = v2.Compose([lambda x, b, y: (x, b[1:], y[1:]), v2.SanitizeBoundingBoxes()])
    with pytest.raises(ValueError, match="another number of labels.*'iscrowd'"):
        table = coco.transform("image", steps, boxes="boxes", labels="labels")
        list(stoker.DataLoader(table, 12, optimize=optimize))


@pytest.mark.parametrize("planes", [1, 3])
def test_planes_of_classes_are_no_objects_where_the_counts_meet(planes):
    rows = {"x": np.ones((3, 3, 6, 6), "u1"), "mask": np.ones((3, planes, 6, 6), "u1")}
    table = stoker.open(rows | {"boxes": [np.zeros((n, 4), "f4") for n in (3, 1, 2)]}).map(dict)
    table = table.transform("x", v2.SanitizeBoundingBoxes(), masks="mask", boxes="boxes")
    assert table[:]["mask"].shape == (3, planes, 6, 6)


@pytest.mark.parametrize("optimize", [True, False])
def test_ragged_holds_after_a_resize(optimize):
    table = painted(6).select(["image"]).transform("image", v2.Resize((8, 8))).cache()
    [batch] = stoker.DataLoader(table.transform("image", v2.RandomZoomOut()), 6, optimize=optimize)
    assert isinstance(batch["image"], list)
    [batch] = stoker.DataLoader(table.transform("image", lambda x: x), 6, optimize=optimize)
    assert batch["image"].shape == (6, 3, 8, 8)


def test_a_window_is_not_cropped_frame_by_frame():
    windows = painted(4).window({("image", "boxes"): [0, 1]})
    with pytest.raises(ValueError, match="frames of a window"):
        windows.transform("image", v2.RandomIoUCrop(), boxes="boxes")


def test_a_function_that_sorts_boxes_must_sort_all_their_fields(tmp_path):
    def backwards(image, *fields):
        return image, *(each.flip(0) for each in fields)

    coco = stoker.open(
        write_coco(tmp_path), format="coco", root=tmp_path / "images", ragged="image"
    )
    with pytest.raises(ValueError, match="reordered the boxes, but not 'iscrowd'"):
        coco.transform("image", backwards, boxes="boxes", labels="labels")[:]
    table = coco.transform("image", backwards, boxes="boxes", labels=["labels", "iscrowd", "area"])
    same(table[1]["area"], coco[1]["area"][::-1])
