"""On torch's generator, operations give torchvision's bytes, and leave the generator as it does."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import transforms as v1
from torchvision.transforms import v2

from stoker.errors import NoFastPath
from stoker.media.image.operations.containers import InTurn
from stoker.media.image.operations.registry import flattened, operation_for
from stoker.media.image.pixels import Pixels, form_of
from stoker.media.image.torch_words import Call, run_on_torchs_generator
from tests.support import same
from tests.vision_files import textured

RANDOM = {
    "crop": lambda tv: tv.RandomCrop(9, 1, pad_if_needed=True),
    "crop without room": lambda tv: tv.RandomCrop(12, pad_if_needed=True),
    "crop padded twice": lambda tv: tv.RandomCrop(16, 2, True, padding_mode="reflect"),
    "resized crop": lambda tv: tv.RandomResizedCrop(12),
    "resized crop that often fails": lambda tv: tv.RandomResizedCrop(12, (0.9, 1), (0.4, 2.3)),
    "flip": lambda tv: tv.RandomHorizontalFlip(0.3),
    "jitter": lambda tv: tv.ColorJitter(0.4, 0.4, 0.4, 0.2),
    "half a jitter": lambda tv: tv.ColorJitter(contrast=(0.5, 0.5), hue=0.1),
    "no jitter": lambda tv: tv.ColorJitter(),
    "rotation that expands": lambda tv: tv.RandomRotation(40, expand=True),
    "affine": lambda tv: tv.RandomAffine(9, (0.2, 0.1), (0.8, 1.1), (1, 5, 2, 9)),
    "shear": lambda tv: tv.RandomAffine(0, shear=8),
    "apply": lambda tv: tv.RandomApply([tv.RandomResizedCrop(12), tv.RandomGrayscale(0.5)], 0.6),
    "AutoAugment": lambda tv: tv.AutoAugment(),
    "RandAugment": lambda tv: tv.RandAugment(),
    "TrivialAugmentWide": lambda tv: tv.TrivialAugmentWide(),
}
SIZES = [(12, 12), (12, 17), (23, 12), (9, 30), (21, 19)]


def check(transforms, images, seed=0):
    """Each row calls all `transforms` on its image, as a `__getitem__` with several views does."""
    torch.manual_seed(seed)
    expected = [[transform(image) for transform in transforms] for image in images]
    end_state = torch.get_rng_state()

    torch.manual_seed(seed)
    pixels = Pixels.of(images, form_of(images[0]))
    operations = [InTurn(tuple(map(operation_for, flattened(each)))) for each in transforms]
    canvases = run_on_torchs_generator([Call(operation, pixels) for operation in operations])
    same(torch.get_rng_state(), end_state)
    for canvas, views in zip(canvases, zip(*expected, strict=True), strict=True):
        for found, view in zip(canvas.render().items(), views, strict=True):
            np.testing.assert_array_equal(np.asarray(found), np.asarray(view))


@pytest.mark.parametrize("tv", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("kinds", [1, len(SIZES)], ids=["one size", "many sizes"])
@pytest.mark.parametrize("name", [*RANDOM, "erasing"])
def test_each_transform_by_itself(tv, kinds, name):
    images = [textured(*size) for size in SIZES[-kinds:]] * (100 // kinds)
    if name == "erasing":
        check([tv.Compose([v1.ToTensor(), tv.RandomErasing(0.8, (0.2, 0.9), value=2)])], images)
    else:
        check([RANDOM[name](tv)], images)


@given(
    st.sampled_from([v1, v2]),
    st.lists(st.lists(st.sampled_from(list(RANDOM)), max_size=3), min_size=1, max_size=2),
    st.lists(st.sampled_from(SIZES), min_size=1, max_size=9),
    st.integers(0, 999),
)
def test_several_transforms_draw_row_by_row(tv, views, sizes, seed):
    transforms = [v1.Compose([RANDOM[name](tv) for name in names]) for names in views]
    check(transforms, [textured(*size) for size in sizes], seed)


def test_a_draw_that_equals_p_is_left_to_torchvision():
    torch.manual_seed(0)
    flip = v1.RandomHorizontalFlip(torch.rand(1).item())
    with pytest.raises(NoFastPath, match="equals"):
        check([flip], [textured(4, 4)])
