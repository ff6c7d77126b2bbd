"""Frames, masks and boxes go through a transform together."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import stoker
from tests.support import same
from tests.vision_files import encoded, paletted, pictures, textured

IMAGES = [textured(12, 10, seed) for seed in range(4)]


def rolled(x):
    return x.roll(int(torch.randint(99, ())), -1)


@pytest.mark.parametrize("last", [[], [rolled]])
def test_frames_and_fields_share_one_draw(last):
    data = [encoded(IMAGES[0])] * 30
    transform = v1.Compose([v1.RandomCrop(6), v1.ColorJitter(0.5), v1.ToTensor(), *last])
    clips = stoker.open({"x": data}).window({"x": [0, 1, 2]}).transform("x", transform)["x"][:]
    assert clips.shape == (28, 3, 3, 6, 6) and (clips == clips[:, :1]).all()
    pair = stoker.open({"a": data, "b": data}).transform(["a", "b"], transform)[:]
    same(pair["a"], pair["b"])
    assert len(np.unique(clips, axis=0)) > 20 < len(np.unique(pair["a"], axis=0))


def test_a_bad_frame_or_mask_names_its_row():
    data = [*map(encoded, IMAGES), encoded(IMAGES[0])[:60]]
    with pytest.raises(stoker.DataError, match="field 'm'.*truncated") as raised:
        stoker.open({"x": data[:1] * 5, "m": data}).transform("x", v2.RandomCrop(4), masks="m")[:]
    assert raised.value.row == 4
    with pytest.raises(stoker.DataError, match="field 'x'.*truncated"):
        stoker.open({"x": data}).window({"x": [-1, 0]}).transform("x", v2.RandomCrop(4))[:]
    table = stoker.open({"x": data[:4], "m": np.zeros((4, 9, 9), "u1")})
    with pytest.raises(stoker.DataError, match=r"mask is \(9, 9\), but its image is \(10, 12\)"):
        table.transform("x", v2.RandomCrop(4), masks="m")[:]


GEOMETRY = st.one_of(
    st.builds(
        v2.Resize, st.one_of(st.integers(9, 60), st.tuples(st.integers(9, 60), st.integers(9, 60)))
    ),
    st.builds(v2.CenterCrop, st.integers(9, 60)),
    st.builds(
        v2.Pad,
        st.lists(st.integers(0, 5), min_size=4, max_size=4),
        st.just({tv_tensors.Mask: 7, "others": 0}),
    ),
    st.sampled_from([v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1), v2.RandomInvert(1)]),
    st.just(v2.Lambda(lambda x: x)),
)
WARPS = [
    v2.RandomRotation((25, 25), expand=True),
    v2.RandomAffine((9, 9), None, (1.25, 1.25), (7, 7)),
]


@given(
    st.lists(GEOMETRY, min_size=1, max_size=4),
    st.sampled_from([None, *WARPS]),
    st.sampled_from(["f4", "i8"]),
)
def test_masks_and_boxes_follow_as_tv_tensors_do(parts, warp, dtype):
    images = [textured(40, 30), textured(23, 37, 1)]
    masks = [pictures(image.height, image.width) % 5 for image in images]
    boxes = [np.array([[1, 2, 20, 25], [5.5, 6, 9, 28]]).astype(dtype), np.zeros((0, 4), dtype)]
    types = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
    transform = v2.Compose(
        [*parts, *[warp] * bool(warp), v2.ToImage(), v2.ToDtype(types, scale=True)]
    )
    table = stoker.open(
        {"x": list(map(encoded, images)), "m": [encoded(paletted(m)) for m in masks], "b": boxes}
    )
    table = table.transform("x", transform, masks=["m"], boxes=["b"])
    for row, image, mask, box in zip(table, images, masks, boxes, strict=True):
        box = tv_tensors.BoundingBoxes(box, format="XYXY", canvas_size=image.size[::-1])
        image, mask, box = transform(image, tv_tensors.Mask(mask[None]), box)
        np.testing.assert_allclose(row["x"], image, atol=1e-5, strict=True)
        np.testing.assert_allclose(row["b"], box, atol=1e-3, strict=True)
        assert row["m"].dtype == np.int64 and (row["m"] != mask.numpy()).mean() <= 0.01 * bool(warp)


def test_random_geometry_keeps_images_masks_and_boxes_together():
    mask = np.zeros((60, 80), "u1")
    mask[20:40, 30:60] = 1
    columns = {"x": np.tile(255 * mask, (50, 3, 1, 1)), "m": np.tile(mask, (50, 1, 1))}
    table = stoker.open(columns | {"b": np.tile(np.float32([[30, 20, 60, 40]]), (50, 1, 1))})
    parts = [
        v2.RandomCrop((56, 76)),
        v2.RandomHorizontalFlip(),
        v2.RandomRotation(15),
        v2.RandomPerspective(0.3),
    ]
    table = table.transform("x", v2.Compose([*parts, v2.Resize((40, 50))]), masks="m", boxes="b")
    torch.manual_seed(0)
    for row in table:
        ys, xs = np.nonzero(row["m"])
        assert ((row["x"][0] > 127) != row["m"]).mean() < 0.05
        # The box of a box is loose after a second warp, but never cuts the object.
        outside = (row["b"][0] - [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]) * [-1, -1, 1, 1]
        assert (outside > -1.5).all() and (outside < 5).all()


def test_fields_share_one_draw_on_worker_threads_too():
    x, crop = pictures(64, 3, 20, 20), v1.RandomCrop(8)
    table = stoker.open({"a": x, "b": x}).transform(["a", "b"], lambda image: crop(image) + 0)
    for batch in stoker.DataLoader(table, 4, num_workers=2, worker_method="thread"):
        same(batch["a"], batch["b"])


@pytest.mark.parametrize(
    ("stored", "channels"), [((20, 24, 1), 1), ((20, 24, 5), 5), ((5, 20, 24), 5)]
)
def test_masks_beside_images_with_channels_last(stored, channels):
    table = stoker.open({"x": pictures(2, 20, 24, 3), "m": pictures(2, *stored)})
    found = table.transform("x", v2.Resize((8, 9)), channels_last=True, masks="m")["m"][:]
    assert found.shape == (2, channels, 8, 9)


def test_boxes_must_have_four_numbers():
    table = stoker.open({"x": pictures(2, 3, 9, 9), "b": np.ones((2, 3, 8))})
    with pytest.raises(stoker.DataError, match="row 0, field 'b'.*x1, y1"):
        table.transform("x", v2.RandomCrop(4), boxes="b")[:]
