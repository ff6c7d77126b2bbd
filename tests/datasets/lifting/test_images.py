"""Lifted images and transforms have torchvision's bytes and draws."""

import pytest
import timm.data.random_erasing
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms as v1
from torchvision.transforms import v2

import stoker
from tests.datasets.lifting import corpus
from tests.datasets.lifting.comparing import Forgiving, check, from_cell
from tests.support import same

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


class TwoTransforms(corpus.Data):
    def __getitem__(self, i):
        image = Image.open(self.paths[i]).convert("RGB")
        return self.first(image), self.second(image)


def two_transforms(root, *second):
    dataset = TwoTransforms(root)
    dataset.first = v1.Compose([v1.Resize((8, 8)), v1.ToTensor(), v1.Normalize(0.4, 0.3)])
    dataset.second = v1.Compose([v1.Resize((12, 12)), *second])
    return dataset


@pytest.fixture
def _doubles():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("_doubles")
@pytest.mark.parametrize(
    "second", [v1.RandomResizedCrop(4), v2.RandomHorizontalFlip(), v1.CenterCrop(4)], ids=repr
)
def test_floats_that_are_doubles(root, second, caplog):
    """A double takes two words of the generator, so only what draws nothing is lifted."""
    loader = check(lambda: two_transforms(root, second, v1.ToTensor()))
    assert ("is lifted" in loader.explain()) == isinstance(second, v1.CenterCrop)
    assert not caplog.text


@pytest.mark.parametrize(
    "second",
    [
        [v1.RandomChoice([v1.Grayscale(3), v1.RandomInvert()]), v1.ToTensor()],
        [v2.RandomApply([v2.GaussianBlur(3, (1, 1))]), v1.ToTensor()],
        [v1.ToTensor(), v1.RandomErasing(1, value="random")],
        [v1.ToTensor(), v2.RandomErasing(1, value="random")],
        [v1.ToTensor(), timm.data.random_erasing.RandomErasing(1, device="cpu")],
        [v1.ToTensor(), v1.ColorJitter(0.5)],
    ],
    ids=["choice", "blur", "noise", "v2's noise", "timm", "jitter of tensors"],
)
def test_operations_with_other_draws_or_bytes_are_not_used(root, second, caplog):
    assert "no exact kernel" in check(lambda: two_transforms(root, *second)).explain()
    assert not caplog.text


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_pillows_limit_also_holds_for_images_that_were_kept(root, monkeypatch):
    ours, theirs = (each.DataLoader(Forgiving(root), 4) for each in (stoker, data))
    same(list(ours), list(theirs))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    same(list(ours), refused := list(theirs))
    assert not torch.cat(refused).any()


@pytest.mark.parametrize(
    ("kind", "owner", "name"),
    [
        (corpus.Photos, Image, "open"),
        (corpus.Photos, Image.Image, "convert"),
        (corpus.TwoViews, Image, "fromarray"),
        (corpus.TwoViews, Image.Image, "transpose"),
    ],
)
def test_a_patch_to_pillow_is_run(root, monkeypatch, kind, owner, name, caplog):
    shipped = getattr(owner, name)

    def patched(*args, **keywords):
        return shipped(*args, **keywords).point(lambda value: value // 2)

    monkeypatch.setattr(owner, name, patched)
    assert "is lifted" not in check(lambda: kind(root)).explain()
    assert not caplog.text


def test_a_collate_fn_gets_read_only_arrays_as_under_pytorch(root, always_lifted):
    kind = from_cell(["return np.asarray(Image.open(self.paths[i]).convert('RGB').resize((8, 8)))"])
    check(lambda: kind(root), collate_fn=lambda rows: [row.flags.writeable for row in rows])
