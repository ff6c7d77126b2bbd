"""Each operation against torchvision or timm: its bytes with fixed parameters, and its draws."""

import platform
import random

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from timm.data import auto_augment, create_transform
from timm.data import transforms as timm_transforms
from timm.data.random_erasing import RandomErasing as TimmErasing
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import autoaugment, v2
from torchvision.transforms import functional as F

import stoker
from stoker.media.image.canvas import Canvas
from stoker.media.image.draws import Draws, HashedWords
from stoker.media.image.operations.registry import operation_for
from stoker.media.image.pixels import Pixels, form_of
from tests.vision_files import encoded, pictures, textured

# On ARM, Pillow's compiler fuses products and sums, which moves the odd byte by one.
EXACT = 0 if platform.machine() in ("x86_64", "AMD64") else 1
LIBRARIES = pytest.mark.parametrize("tv", [v1, v2], ids=["v1", "v2"])
IMAGES = [textured(61, 47), textured(32, 32, 1), textured(5, 19, 2)]


def as_array(image):
    return np.asarray(F.pil_to_tensor(image) if isinstance(image, Image.Image) else image)


class GivenWords(HashedWords):
    """Words that stand for these fractions, and then for halves."""

    can_jump = False

    def __init__(self, fractions):
        self.fractions = np.array([*fractions, *[0.5] * 99])

    def _fractions(self, positions):
        return self.fractions[positions]


def ours(transform, image, *fractions):
    """Run one transform's operation on one image, with these draws."""
    operation, canvas = operation_for(transform), Canvas(Pixels.of([image], form_of(image)))
    operation.run(canvas, Draws(GivenWords(fractions), np.zeros(1, np.int64)))
    return canvas.render().values[0]


def difference(found, expected):
    expected = as_array(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return np.abs(found.astype(float) - expected)


def fixed(tv):
    """Transforms whose parameters have no room to vary."""
    for name in ("brightness", "contrast", "saturation"):
        yield from (tv.ColorJitter(**{name: (factor, factor)}) for factor in (0, 0.37, 1.62))
    yield from (tv.ColorJitter(hue=(shift, shift)) for shift in (-0.5, -0.13, 0.001, 0.31))
    yield from (tv.Grayscale(1), tv.Grayscale(3), tv.RandomGrayscale(1))
    yield from (tv.RandomInvert(1), tv.RandomPosterize(3, 1), tv.RandomSolarize(0.6, 1))
    yield from (tv.RandomAutocontrast(1), tv.RandomEqualize(1))
    yield from (tv.RandomAdjustSharpness(factor, 1) for factor in (0, 0.4, 2.5))
    yield tv.RandomApply([tv.RandomVerticalFlip(1), tv.CenterCrop(4)], 1)
    yield tv.RandomChoice([tv.Pad(3), tv.RandomInvert(1)], [0, 1])
    yield tv.RandomOrder([tv.RandomHorizontalFlip(1), tv.RandomInvert(1)])


def warps(tv, modes):
    """torchvision draws in float32, so these numbers are ones that it holds exactly."""
    for mode in modes:
        for angle in (0, 17.25, -100.125, 90, 180):
            yield tv.RandomRotation((angle, angle), mode, fill=1)
            yield tv.RandomRotation((angle, angle), mode, expand=True)
        yield tv.RandomRotation((33, 33), mode, center=(3, 11))
        yield tv.RandomAffine((0, 0), scale=(1.375, 1.375), interpolation=mode)
        yield tv.RandomAffine((-21, -21), None, (0.75, 0.75), (9, 9, -14, -14), mode, fill=1)
        yield tv.RandomAffine((5, 5), shear=(30, 30), interpolation=mode, center=(2, 3))


@LIBRARIES
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_pil_images_get_pillows_bytes(tv, mode):
    for transform in [
        *fixed(tv),
        tv.RandomSolarize(99.5, 1),
        *warps(tv, [Mode.NEAREST, Mode.BILINEAR, Mode.BICUBIC]),
    ]:
        for image in (image.convert(mode) for image in IMAGES):
            assert difference(ours(transform, image), transform(image)).max() <= EXACT, transform


@pytest.mark.parametrize("shift", [0.002, -0.21, 0.4])
def test_hue_is_pillows_for_every_colour(shift):
    colours = np.arange(1 << 24, dtype="<u4").view("u1").reshape(4096, 4096, 4)[..., :3]
    transform, image = v1.ColorJitter(hue=(shift, shift)), Image.fromarray(colours)
    found = ours(transform, image)
    assert np.abs(found.astype("i2") - as_array(transform(image))).max() <= EXACT


@given(
    st.lists(st.integers(1, 150), min_size=4, max_size=4),
    st.sampled_from([Mode.NEAREST, Mode.BILINEAR, Mode.BICUBIC, Mode.LANCZOS]),
    st.sampled_from(["RGB", "L"]),
    st.booleans(),
)
def test_resizing_gives_pillows_bytes(sizes, mode, colours, flipped):
    image = Image.fromarray(pictures(*sizes[:2], 3) // 128 * 255).convert(colours)
    steps = [v1.RandomHorizontalFlip(flipped), v1.Resize(sizes[2:], mode)]
    transform = v1.RandomApply(steps, 1)
    assert difference(ours(transform, image), transform(image)).max() == 0


@LIBRARIES
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("channels", [3, 1])
def test_tensors_are_within_a_level(tv, dtype, channels):
    resizes = [
        tv.Resize(size, mode, antialias=antialias)
        for size in ((9, 70), 23)
        for mode, antialias in [(Mode.BILINEAR, True), (Mode.BILINEAR, False), (Mode.BICUBIC, True)]
    ]
    nearest = [tv.Resize((13, 71), mode) for mode in (Mode.NEAREST, Mode.NEAREST_EXACT)]
    blurs = [tv.GaussianBlur((3, 7), (1.3, 1.3)), tv.GaussianBlur(9, (0.2, 0.2))]
    for image in IMAGES:
        tensor = F.convert_image_dtype(F.pil_to_tensor(image)[:channels], dtype)
        for transform in [*fixed(tv), *resizes, *nearest, *blurs, *warps(tv, [Mode.BILINEAR])]:
            name = type(transform).__name__
            if (
                tv is v1
                and dtype.is_floating_point
                and name in ("RandomPosterize", "RandomEqualize")
            ):
                continue
            tolerance = 1e-4 if dtype.is_floating_point else 2 if name == "Resize" else 1
            assert difference(ours(transform, tensor), transform(tensor)).max() <= tolerance, (
                transform
            )


@LIBRARIES
def test_the_nearest_pixel_of_a_tensor_differs_only_at_ties(tv):
    tensor = F.pil_to_tensor(IMAGES[0])
    for transform in warps(tv, [Mode.NEAREST]):
        assert (difference(ours(transform, tensor), transform(tensor)) > 0).mean() < 0.005, (
            transform
        )


@LIBRARIES
def test_blur_of_a_pil_image_is_within_a_level(tv):
    transform = tv.GaussianBlur(23, (1.7, 1.7))
    assert difference(ours(transform, IMAGES[0]), transform(IMAGES[0])).max() <= 1


@pytest.mark.parametrize("mode", [Mode.NEAREST, Mode.BILINEAR, Mode.BICUBIC])
def test_perspective(mode):
    image, rng = IMAGES[0], np.random.default_rng(0)
    corners = np.array([[0, 0], [60, 0], [60, 46], [0, 46]])
    for draws in rng.random((5, 4, 2)):
        moved = corners + (draws * [16, 12]).astype(int) - np.where(corners, [15, 11], 0)
        for given_as in [image, F.to_tensor(image)][: 1 + (mode == Mode.BILINEAR)]:
            found = ours(v1.RandomPerspective(0.5, 1, mode, 1), given_as, 0, *draws.ravel())
            expected = F.perspective(given_as, corners.tolist(), moved.tolist(), mode, [1.0] * 3)
            assert difference(found, expected).max() <= (EXACT if given_as is image else 1e-4)


@LIBRARIES
@pytest.mark.parametrize("kind", ["RandAugment", "TrivialAugmentWide"])
@pytest.mark.parametrize("mode", [Mode.NEAREST, Mode.BILINEAR])
def test_every_augmentation_at_every_magnitude(tv, kind, mode):
    image = IMAGES[0]
    for level in range(31):
        options = {"num_ops": 1, "magnitude": level} if kind == "RandAugment" else {}
        transform = getattr(tv, kind)(interpolation=mode, fill=7, **options)
        if tv is v1:
            space = transform._augmentation_space(31, *[(47, 61)] * (kind == "RandAugment"))
        else:
            space = {
                n: (f(31, 47, 61), sign) for n, (f, sign) in transform._AUGMENTATION_SPACE.items()
            }
        for number, (name, (values, signed)) in enumerate(space.items()):
            value = float(values[level]) if values is not None and values.ndim else 0.0
            value *= -1 if signed and level % 2 else 1
            if tv is v1:
                expected = autoaugment._apply_op(image, name, value, mode, 7)
            else:
                expected = transform._apply_image_or_video_transform(
                    image, name, value, mode, transform._fill
                )
            bins = [(level + 0.5) / 31] * (kind == "TrivialAugmentWide")
            negates = 0.9 if (level % 2 == 1) == (tv is v1) else 0.1
            found = ours(transform, image, (number + 0.5) / len(space), *bins, negates)
            assert difference(found, expected).max() <= EXACT, (name, level)


@pytest.mark.parametrize("name", sorted(auto_augment.NAME_TO_OP.keys() - {"GaussianBlurRand"}))
@pytest.mark.parametrize("filter", [Image.BILINEAR, Image.BICUBIC])
def test_timms_augmentations(name, filter):
    options = {"translate_const": 20, "img_mean": (124, 116, 104), "interpolation": filter}
    for magnitude, sign in [(0, 0.1), (3, 0.1), (7, 0.9), (10, 0.9)]:
        op = auto_augment.AugmentOp(name, 1, magnitude, options)
        found = ours(auto_augment.AutoAugment([[op]]), IMAGES[0], 0, 0, 0, 0, sign)
        random.seed(0 if sign < 0.5 else 1)  # timm negates after the first, and not the second
        assert difference(found, op(IMAGES[0])).max() <= EXACT, magnitude


@pytest.mark.parametrize("size", [24, (20, 40), 90])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_timms_evaluation(size, crop_mode):
    size = (3, *size) if isinstance(size, tuple) else size
    transform = create_transform(size, crop_mode=crop_mode, interpolation="bicubic")
    table = stoker.open({"x": list(map(encoded, IMAGES))}).transform("x", transform)
    assert "Python" not in stoker.DataLoader(table).explain()
    assert difference(table["x"][:], torch.stack(list(map(transform, IMAGES)))).max() < 1e-5


@LIBRARIES
@given(
    st.integers(0, 12),
    st.sampled_from(["constant", "edge", "reflect", "symmetric"]),
    st.integers(1, 40),
)
def test_crops_that_pad_if_needed(tv, padding, mode, size):
    transform = tv.RandomCrop(size, padding, pad_if_needed=True, fill=(1, 2, 3), padding_mode=mode)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "randint", lambda low, high, size: torch.tensor(high - 1))
        expected = transform(IMAGES[2])
    assert difference(ours(transform, IMAGES[2], 0.9999, 0.9999), expected).max() == 0


def statistics(images):
    """Numbers that between them show geometry, colour and noise."""
    x = images.double()
    moments = [x.mean((1, 2, 3)), x.std((1, 2, 3)), (x[:, 0] - x[:, 2]).mean((1, 2))]
    edges = [x[:, :, 0].mean((1, 2)), x[:, :, :, -1].mean((1, 2)), x[:, 1, 7, 9]]
    return [*moments, *edges, x.diff(dim=3).abs().mean((1, 2, 3))]


def same_distribution(transform, image, count=1200):
    stored = (
        [encoded(image)] * count
        if isinstance(image, Image.Image)
        else image.expand(count, -1, -1, -1)
    )
    loader = stoker.DataLoader(stoker.open({"x": stored}).transform("x", transform), count, seed=0)
    assert "Python" not in loader.explain()
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    copy = image.copy if isinstance(image, Image.Image) else image.clone
    theirs = torch.stack([torch.as_tensor(as_array(transform(copy()))) for _ in range(count)])
    [batch] = loader
    for mine, expected in zip(statistics(batch["x"]), statistics(theirs), strict=True):
        # Both get a little noise, so that values which come often need not agree to the last bit.
        mine, expected = (x + 1e-3 * torch.randn(count) for x in (mine, expected))
        assert scipy.stats.ks_2samp(mine, expected, method="asymp").pvalue > 1e-4


@LIBRARIES
@pytest.mark.parametrize(
    "make",
    [
        lambda tv: tv.ColorJitter(0.6, 0.9, 0.8, 0.2),
        lambda tv: tv.RandomRotation((-20, 50)),
        lambda tv: tv.RandomAffine(10, (0.1, 0.3), (0.7, 1.2), (-5, 20, 0, 10)),
        lambda tv: tv.RandomAffine(0, (0.2, 0.1)),
        lambda tv: tv.RandomPerspective(0.6, 0.8),
        lambda tv: tv.Compose([tv.RandomGrayscale(0.3), tv.RandomSolarize(100, 0.6)]),
        lambda tv: tv.RandomApply([tv.GaussianBlur(7, (0.3, 2))], 0.7),
        lambda tv: tv.RandomChoice(
            [tv.RandomInvert(1), tv.RandomRotation(90), tv.Grayscale(3)], [1, 2, 5]
        ),
        lambda tv: tv.RandomOrder(
            [tv.RandomInvert(1), tv.RandomCrop((24, 30), 4), tv.RandomPosterize(2, 1)]
        ),
        *(lambda tv, policy=policy: tv.AutoAugment(policy) for policy in v1.AutoAugmentPolicy),
        lambda tv: tv.RandAugment(3, 20),
        lambda tv: tv.TrivialAugmentWide(),
    ],
)
def test_draws_have_torchvisions_distribution(tv, make):
    same_distribution(make(tv), textured(30, 24))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize(
    "transform",
    [v2.GaussianNoise(0.05, 0.2), v2.GaussianNoise(clip=False), v2.TrivialAugmentWide()],
)
def test_draws_for_tensors(transform, dtype):
    same_distribution(transform, F.convert_image_dtype(F.pil_to_tensor(textured(30, 24)), dtype))


@pytest.mark.parametrize(
    "options",
    [
        {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.5, "re_mode": "pixel"},
        {"auto_augment": "rand-m6-n3-mstd101-tweights", "interpolation": "random"},
        {"auto_augment": "original-mstd0.5", "re_prob": 0.8, "re_count": 3, "re_mode": "rand"},
        {"auto_augment": "3a", "color_jitter": 0.3, "train_crop_mode": "rkrc"},
        {
            "train_crop_mode": "rkrr",
            "grayscale_prob": 0.2,
            "color_jitter_prob": 0.7,
            "re_prob": 0.6,
        },
    ],
)
def test_draws_have_timms_distribution(options):
    same_distribution(create_transform(20, is_training=True, **options), textured(30, 24))


def test_timms_parts_by_themselves():
    same_distribution(timm_transforms.RandomCropOrPad((30, 20), fill=9), textured(30, 24))
    same_distribution(TimmErasing(1, max_count=2, device="cpu"), F.to_tensor(textured(30, 24)))
