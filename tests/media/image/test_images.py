"""Images as people store them: modes, classes, `decode`, masks, boxes and clips."""

import io
import tarfile

import datasets
import h5py
import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import stoker
from tests.support import same
from tests.vision_files import encoded, pictures, textured

DEEP = np.arange(5 * 6 * 13, dtype="u2").reshape(5, 6, 13) * 150


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def tiff(array, **options):
    tifffile.imwrite(file := io.BytesIO(), array, **options)
    return file.getvalue()


def planes(image):
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def paletted(indices):
    image = Image.fromarray(indices)
    image.putpalette(pictures(768).tolist())
    return image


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


IMAGES = [textured(12, 10, seed) for seed in range(4)]
EXPECTED = np.stack(list(map(planes, IMAGES)))
# A BMP whose last pixels are black ends in zeros, which NumPy strips from a string.
ENDS_IN_ZEROS = EXPECTED * (np.arange(10) > 0)[:, None].astype("u1")


def test_paths_in_a_csv(tmp_path):
    for number, image in enumerate(IMAGES):
        put(tmp_path / "data" / f"é{number}.png", encoded(image))
    (csv := tmp_path / "a.csv").write_text(
        "path,y\n" + "".join(f"é{n}.png,{n}\n" for n in range(5)), "utf-8"
    )
    table = stoker.open(csv).decode("path", root=tmp_path / "data")
    same(table["path"][:4], EXPECTED)
    for each in (table, table.transform("path", v1.RandomCrop(4))):
        with pytest.raises(stoker.DataError, match="listed in.*a.csv") as raised:
            each[:]
        assert (raised.value.path, raised.value.row) == (str(tmp_path / "data" / "é4.png"), 4)
    with pytest.raises(stoker.DataError, match=r"\.decode"):
        stoker.open(csv).transform("path", v1.ToTensor())

    def cached():
        return (
            stoker.open(csv)
            .subset([0])
            .decode("path", root=tmp_path / "data")
            .cache(disk=True)[0]["path"]
        )

    same(cached(), EXPECTED[0])
    put(tmp_path / "data" / "é0.png", encoded(IMAGES[1]))
    same(cached(), EXPECTED[1])


def test_records_of_bytes_or_paths(tmp_path):
    put(tmp_path / "1.png", encoded(IMAGES[1]))
    records = [{"bytes": encoded(image), "path": "elsewhere.png"} for image in IMAGES]
    pq.write_table(pa.table({"x": records}), tmp_path / "a.parquet")
    same(stoker.open(tmp_path / "a.parquet").transform("x", v1.PILToTensor())["x"][:], EXPECTED)
    records[1] = {"bytes": None, "path": "1.png"}
    pq.write_table(pa.table({"x": records}), tmp_path / "b.parquet")
    same(stoker.open(tmp_path / "b.parquet").decode("x", root=tmp_path)["x"][:], EXPECTED)


@pytest.mark.parametrize("layout", ["strings", "matrix", "opaque", "runs"])
def test_bytes_however_hdf5_holds_them(tmp_path, layout):
    files = [encoded(image.transpose(1, 2, 0), "BMP") for image in ENDS_IN_ZEROS]
    strings = np.array(files)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        if layout == "runs":
            file.create_dataset("x", (4,), h5py.vlen_dtype("u1"))[:] = [
                np.frombuffer(f, "u1") for f in files
            ]
        else:
            kinds = {"strings": strings, "matrix": strings.view("u1").reshape(4, -1)}
            file["x"] = kinds.get(layout, strings.view(f"V{strings.itemsize}"))
    table = stoker.open(tmp_path / "a.h5").select({"y": "x"})
    same(table.transform("y", v1.PILToTensor())["y"][:], ENDS_IN_ZEROS)
    same(stoker.concat([table, table]).decode("y")["y"][4:], ENDS_IN_ZEROS)
    clips = np.stack([ENDS_IN_ZEROS[:-1], ENDS_IN_ZEROS[1:]], 1)
    same(table.window({"y": [0, 1]}).transform("y", v1.PILToTensor())["y"][:], clips)
    same(table.decode("y").window({"y": [0, 1]}).transform("y", v1.PILToTensor())["y"][:], clips)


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
