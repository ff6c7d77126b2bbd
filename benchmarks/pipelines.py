"""Common image pipelines on `ImageFolder` and `CIFAR10`, with only the import changed."""

import torch
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as tv
from torchvision.transforms import v2

import stoker
from benchmarks.timing import epochs, stock

MEAN, STD = (0.49, 0.48, 0.45), (0.25, 0.24, 0.26)
MIXUP = v2.MixUp(alpha=0.2, num_classes=10)


def unchanged(image):
    return image


def mixed(samples):
    return MIXUP(*data.default_collate(samples))


def floats():
    return [tv.ToTensor(), tv.Normalize(MEAN, STD)]


def cropped():
    return [tv.RandomResizedCrop(224), tv.RandomHorizontalFlip()]


def padded():
    return [tv.RandomCrop(32, padding=4), tv.RandomHorizontalFlip()]


def of_timm():
    from timm.data import create_transform

    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    return create_transform(
        224, True, interpolation="bicubic", mean=MEAN, std=STD, **options
    ).transforms


PIPELINES = {
    "crop": lambda: [*cropped(), *floats()],
    "evaluation": lambda: [tv.Resize(256), tv.CenterCrop(224), *floats()],
    "jitter": lambda: [*cropped(), tv.ColorJitter(0.4, 0.4, 0.4), *floats()],
    "rotation": lambda: [
        tv.Resize((224, 224)),
        tv.RandomHorizontalFlip(),
        tv.RandomRotation(15),
        tv.ColorJitter(0.2, 0.2, 0.2, 0.1),
        *floats(),
    ],
    "recipe": lambda: [
        *cropped(),
        tv.TrivialAugmentWide(interpolation=tv.InterpolationMode.BILINEAR),
        *floats(),
        tv.RandomErasing(0.1),
    ],
    "timm": of_timm,
    "lambda": lambda: [*cropped(), tv.Lambda(unchanged), *floats()],
    "small": lambda: [*padded(), *floats()],
    "small jitter": lambda: [
        *padded(),
        tv.RandomRotation(15),
        tv.ColorJitter(0.2, 0.2, 0.2, 0.1),
        *floats(),
    ],
    "small policy": lambda: [*padded(), tv.AutoAugment(tv.AutoAugmentPolicy.CIFAR10), *floats()],
}


def loader(kind, folder, name, workers, **options):
    transform = tv.Compose(PIPELINES[name]())
    if folder.name == "cifar":
        datasets.cifar.check_integrity = lambda *_: True  # the pixels are made up
        dataset = datasets.CIFAR10(folder, transform=transform)
    else:
        dataset = datasets.ImageFolder(folder, transform)
    size, collate_fn = 256 if name.startswith("small") else 64, mixed if name == "recipe" else None
    return kind(dataset, size, True, num_workers=workers, collate_fn=collate_fn, **options)


def pytorch(folder, name, workers):
    return stock(loader(data.DataLoader, folder, name, workers))


def ours(folder, name, workers):
    """Check only that a batch has PyTorch's shape and moments. The tests compare the bytes."""
    plain = loader(data.DataLoader, folder, name, 0)
    expected = torch.cat([batch[0] for batch, _ in zip(plain, range(2), strict=False)])

    def check(batch):
        assert batch[0].shape[1:] == expected.shape[1:] and batch[0].dtype == expected.dtype
        assert (
            abs(batch[0].mean() - expected.mean()) < 0.3
            and 0.6 < batch[0].std() / expected.std() < 1.6
        )

    # Loads the kernels. The pixels that these loaders keep go with them.
    for _ in range(2):
        list(zip(loader(stoker.DataLoader, folder, name, 0), range(3), strict=False))
    timed = loader(stoker.DataLoader, folder, name, workers)
    return epochs(lambda: timed, check)
