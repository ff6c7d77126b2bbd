"""Lifted images and transforms have torchvision's bytes and draws."""

import pytest
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.datasets.lifting import corpus
from tests.datasets.lifting.comparing import check

pytestmark = pytest.mark.usefixtures("always_lifted")


class Transformed(corpus.Data):
    def __getitem__(self, i):
        return self.own(corpus.Image.open(self.paths[i]).convert("RGB"))


@pytest.mark.parametrize("tv", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    "make",
    [
        lambda tv: [
            tv.Resize(30),
            tv.RandomCrop(30),
            tv.RandomVerticalFlip(0.3),
            tv.RandomCrop(30),
        ],
        lambda tv: [tv.CenterCrop(24), tv.RandomCrop(22, 2), tv.RandomHorizontalFlip()],
        lambda tv: [tv.Resize(20), tv.RandomCrop(24, 1, pad_if_needed=True, fill=9)],
        lambda tv: [tv.RandomResizedCrop(24, (0.7, 1), (0.3, 1.1), v1.InterpolationMode.BICUBIC)],
        lambda tv: [
            tv.Resize((24, 24)),
            tv.RandomRotation(40, v1.InterpolationMode.BILINEAR),
            tv.ColorJitter(0.4, 0.4, 0.4, 0.2),
        ],
        lambda tv: [
            tv.CenterCrop(24),
            tv.RandomAffine(9, (0.2, 0.1), (0.8, 1.1), (1, 5, 2, 9)),
            tv.RandomAffine(0),
            tv.ColorJitter(),
        ],
        lambda tv: [
            tv.CenterCrop(24),
            tv.RandomApply([tv.ColorJitter(hue=0.1), tv.RandomGrayscale(0.5)], 0.7),
            tv.RandomSolarize(99),
        ],
        lambda tv: [tv.CenterCrop(24), tv.RandAugment(), tv.TrivialAugmentWide(), tv.AutoAugment()],
        lambda tv: [tv.CenterCrop(24), v1.ToTensor(), tv.RandomErasing(0.8), tv.RandomCrop(20)],
    ],
)
def test_transforms_take_torchs_own_draws(root, tv, make, caplog):
    def dataset():
        parts = make(tv)
        has_tensor = any(isinstance(part, v1.ToTensor) for part in parts)
        (found := Transformed(root)).own = tv.Compose(parts + corpus.FLOATS[has_tensor:])
        return found

    assert "is lifted" in check(dataset, size=7).explain() and not caplog.text
