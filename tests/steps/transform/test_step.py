"""Fused transforms and known datasets, against torchvision."""

import io

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils import data
from torchvision import transforms as v1
from torchvision.transforms import v2

import stoker
from tests import vision_files
from tests.support import same
from tests.vision_files import encoded, photo, pictures

MODES = ["constant", "edge", "reflect", "symmetric"]


def to_float(tv):
    return [v1.ToTensor()] if tv is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


def fused(table, transform, **options):
    table = table.transform("x", transform, **options)
    assert "fused" in stoker.DataLoader(table).explain()
    return table


@given(
    st.data(), st.sampled_from([v1, v2]), st.sampled_from(["encoded", "uint8", "float32", "last"])
)
def test_deterministic_pipelines_equal_torchvisions(draws, tv, source):
    padding = st.one_of(
        st.integers(0, 3), *(st.lists(st.integers(0, 3), min_size=n, max_size=n) for n in (2, 4))
    )
    spatial = st.lists(
        st.one_of(
            st.builds(tv.Pad, padding, st.integers(0, 1), st.sampled_from(MODES)),
            st.builds(tv.CenterCrop, st.tuples(st.integers(5, 12), st.integers(5, 12))),
            st.builds(tv.RandomHorizontalFlip, st.sampled_from([0, 1])),
            st.builds(tv.RandomVerticalFlip, st.just(1)),
        ),
        max_size=3,
    )
    cast = (
        to_float(tv)
        if source == "encoded"
        else [tv.ConvertImageDtype(draws.draw(st.sampled_from([torch.float32, torch.float64])))]
    )
    values = [*cast, *draws.draw(spatial), tv.Normalize([0.4, 0.5, 0.6], [0.2, 0.01, 0.3])]
    transform = tv.Compose(
        [
            tv.RandomHorizontalFlip(0),
            *draws.draw(spatial),
            *values[: draws.draw(st.integers(source == "encoded", 9))],
            *draws.draw(spatial),
        ]
    )
    x = pictures(3, 3, 7, 9).astype("f4" if source == "float32" else "u1")
    inputs, stored = list(torch.from_numpy(x)), x.transpose(0, 2, 3, 1) if source == "last" else x
    if source == "encoded":
        inputs = [Image.fromarray(image.transpose(1, 2, 0)) for image in x]
        stored = list(map(encoded, inputs))
    table = fused(stoker.open({"x": stored}), transform, channels_last=source == "last")
    same(
        torch.from_numpy(table["x"][:]),
        torch.stack([transform(image) for image in inputs]),
        atol=1e-5,
    )


@pytest.mark.parametrize("tv", [v1, v2])
@pytest.mark.parametrize(
    "options",
    [
        {"size": 24},
        {"size": (50, 17)},
        {"size": 40, "max_size": 44},
        {"size": 30, "interpolation": v1.InterpolationMode.BICUBIC},
    ],
)
def test_resize_gives_pillows_bytes(tv, options):
    images = [photo(61, 47), photo(33, 90, 1)]
    transform = tv.Compose([tv.Resize(**options), tv.CenterCrop(16), tv.PILToTensor()])
    table = fused(stoker.open({"x": list(map(encoded, images))}), transform)
    same(torch.from_numpy(table["x"][:]), torch.stack(list(map(transform, images))))


@given(st.integers(14, 70), st.integers(0, 5), st.booleans(), st.booleans())
def test_wide_images_to_tensors_are_exact(width, padding, flipped, channels_last):
    x = pictures(3, 3, 5, width, seed=width)
    stored = x.transpose(0, 2, 3, 1).copy() if channels_last else x
    steps = [
        v1.Pad(padding, 9),
        v1.RandomHorizontalFlip(flipped),
        v1.ConvertImageDtype(torch.float),
    ]
    table = fused(stoker.open({"x": stored}), v1.Compose(steps), channels_last=channels_last)
    same(table["x"][:], v1.Compose(steps)(torch.from_numpy(x)).numpy())


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    "options",
    [{}, {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}, {"restart_marker_rows": 1}],
)
def test_a_crop_of_a_jpeg_is_that_of_pillows_pixels(mode, options, capfd):
    """Only the top of a JPEG is decoded for it, but all of a PNG."""
    Image.fromarray(pictures(333, 90, 3)).convert(mode).save(
        file := io.BytesIO(), "JPEG", **options
    )
    transform = v2.Compose([v2.RandomResizedCrop(48), v2.PILToTensor()])
    sources = file.getvalue(), encoded(Image.open(file))
    tables = [fused(stoker.open({"x": [source] * 100}), transform) for source in sources]
    same(*(list(stoker.DataLoader(table, 50, seed=0)) for table in tables))
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("make", "option", "value"),
    [
        (lambda: v1.ConvertImageDtype(torch.float32), "dtype", torch.float64),
        (lambda: v2.ToDtype(torch.float32), "dtype", torch.float64),
        (lambda: v1.Normalize([0], torch.tensor([0.5])), "std", torch.tensor([0.50004])),
        (lambda: v2.Normalize(np.zeros(1), [1]), "mean", np.ones(1)),
    ],
)
def test_a_change_that_torchvision_does_not_print_is_followed(make, option, value):
    pixels = pictures(4, 4, 3)
    transform = v1.Compose([v1.ToTensor(), last := make()])
    loader = stoker.DataLoader(stoker.open({"x": [encoded(pixels)]}).transform("x", transform))
    list(loader)
    setattr(last, option, value)
    same(next(iter(loader))["x"][0], transform(pixels), atol=1e-5)


def test_one_channel_that_normalize_makes_three():
    transform = v2.Compose([*to_float(v2), v2.Normalize([0.1, 0.2, 0.3], [0.3, 0.2, 0.1])])
    x = torch.from_numpy(pictures(2, 1, 5, 6))
    same(stoker.open({"x": x}).transform("x", transform)["x"][:], transform(x).numpy())


def summary(images):
    """Numbers that tell where a crop or an erased box lies in an image of coordinates."""
    images = images.double()
    return [images[:, c].mean((1, 2)) for c in range(2)] + [
        images[:, 0, 0, 0],
        images[:, 1, -1, -1],
        images[:, 2].std((1, 2)),
    ]


@pytest.mark.parametrize("tv", [v1, v2])
@pytest.mark.parametrize(
    "make",
    [
        *(
            lambda tv, mode=mode: tv.RandomCrop((20, 26), (1, 2, 3, 4), padding_mode=mode)
            for mode in MODES
        ),
        lambda tv: tv.RandomCrop(28, pad_if_needed=True, fill=9),
        lambda tv: tv.Compose([tv.RandomHorizontalFlip(0.3), tv.RandomVerticalFlip()]),
        lambda tv: tv.RandomErasing(0.7),
        lambda tv: tv.RandomErasing(1, value="random"),
        lambda tv: tv.RandomResizedCrop(12),
        lambda tv: tv.RandomResizedCrop(12, scale=(0.9, 1), ratio=(2, 3)),
    ],
)
def test_random_transforms_have_torchvisions_distribution(tv, make):
    image = np.stack([*np.indices((24, 30)) + 1, np.ones((24, 30))]).astype("f4")
    table = fused(
        stoker.open({"x": np.broadcast_to(image, (1500, 3, 24, 30))}), transform := make(tv)
    )
    torch.manual_seed(0)
    theirs = torch.stack([transform(torch.from_numpy(image)) for _ in range(1500)])
    [ours] = stoker.DataLoader(table, 1500, seed=0)
    for mine, expected in zip(summary(ours["x"]), summary(theirs), strict=True):
        assert (
            scipy.stats.ks_2samp(
                mine.round(decimals=4), expected.round(decimals=4), method="asymp"
            ).pvalue
            > 1e-4
        )


def test_a_row_drawn_twice_is_augmented_twice_and_a_seed_replays_it():
    table = stoker.open({"x": pictures(1, 3, 32, 32)}).transform("x", v2.RandomCrop(8))
    first, second = (
        next(iter(stoker.DataLoader(table, 20, sampler=[0] * 20, seed=1)))["x"] for _ in range(2)
    )
    same(first, second)
    assert len(first.unique(dim=0)) > 15
    with pytest.raises(ValueError, match="freeze the draws of RandomCrop"):
        table.cache()


@pytest.mark.parametrize(
    "name", ["MNIST", "FashionMNIST", "KMNIST", "CIFAR10", "CIFAR100", "SVHN", "ImageFolder"]
)
@pytest.mark.parametrize("tv", [v1, v2])
def test_known_datasets_give_pytorchs_batches(tmp_path, monkeypatch, name, tv):
    vision_files.trust_any_checksum(monkeypatch)
    whole = vision_files.make(
        name, tmp_path, tv.Compose([tv.Pad(2, 7), *to_float(tv), tv.Normalize([0.5], [0.2])])
    )
    dataset = data.random_split(whole, [0.75, 0.25])[0]
    loaders = [kind(dataset, 4, True) for kind in (stoker.DataLoader, data.DataLoader)]

    def compare(path):
        assert path in loaders[0].explain()
        same(
            *([torch.manual_seed(0) and None, *loader, torch.rand(1)] for loader in loaders),
            atol=1e-5,
        )

    compare("fused")
    whole.transform = tv.PILToTensor()
    whole.targets = [3] * len(whole)
    compare("fused")
    whole.target_transform = float
    compare("float in Python")


def test_a_subclass_is_not_a_known_dataset():
    class Mine(data.TensorDataset):
        def __getitem__(self, index):
            return -self.tensors[0][index]

    assert next(iter(stoker.DataLoader(Mine(torch.arange(3)), 3))).tolist() == [0, -1, -2]


@pytest.mark.parametrize(
    "middle", [v1.CenterCrop(12), v1.RandomCrop(12, pad_if_needed=True), v1.RandomErasing(0.3)]
)
def test_a_row_does_not_depend_on_what_befalls_the_others(middle):
    images = [encoded(photo(20, 9 + 11 * (n % 8 > 0), n)) for n in range(16)]
    transform = v1.Compose([v1.ToTensor(), middle, v1.Normalize([0.41], [0.23]), v1.CenterCrop(8)])
    table = stoker.open({"x": images}).transform("x", transform).as_tuple()
    alone, together = (
        [x for [x] in stoker.DataLoader(table, size, seed=0, threads=1)] for size in (1, 16)
    )
    same(torch.cat(alone), together[0])
    assert next(iter(stoker.DataLoader(table, 16, device="meta")))[0].dtype == torch.float32


def test_an_image_smaller_than_the_crop_is_an_error_that_names_it():
    table = stoker.open({"x": [encoded(photo(side, side)) for side in (20, 20, 5)]})
    with pytest.raises(ValueError, match="(?s)larger than.*row 2"):
        table.transform("x", v1.RandomCrop(9))[:]
