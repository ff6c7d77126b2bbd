"""Dataset classes as users write them. Those marked `@lifted` must be, and the others are traps.

Each is built on a `Data` folder, and must give under Stoker's loader what it gives under PyTorch's.
"""

import collections
import functools
import os
import random
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import torch
from PIL import Image
from PIL.Image import open as open_image
from torch.utils.data import ConcatDataset, Dataset, Subset, get_worker_info
from torchvision import datasets
from torchvision import transforms as T
from torchvision.transforms import functional as TF
from torchvision.transforms import v2

from tests.vision_files import pictures, textured

ROWS = 14
LIFTED, TRAPS = [], []
SCALE = 3
FLOATS = [T.ToTensor(), T.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.7])]


def lifted(kind):
    LIFTED.append(kind)
    return kind


def trap(kind):
    TRAPS.append(kind)
    return kind


def write_files(root):
    rng = np.random.default_rng(0)
    for n in range(ROWS):
        (folder := root / "photos" / f"c{n % 2}").mkdir(parents=True, exist_ok=True)
        textured(150 + n, 140 - n, n).save(folder / f"{n:02}.jpg")
        textured(20, 20, n).convert(["RGB", "L", "P", "RGBA"][n % 4]).save(root / f"{n}.png")
        x = torch.from_numpy(rng.random((3, 4, 5), "f4"))
        torch.save(x, root / f"{n}.pt")
        torch.save({"x": x, "rest": [x[0].long(), n]}, root / f"dict{n}.pt")
        torch.save({"data": x} if n == 9 else x.double() if n == 4 else x, root / f"odd{n}.pt")
        np.save(root / f"{n}.npy", pictures(4, 5, 3, seed=n))
    torch.save({"x": x, "rest": [x]}, root / "shared.pt")
    with h5py.File(root / "a.h5", "w") as file:
        file["x"], file["y"] = rng.random((ROWS + 4, 3, 16), "f4"), np.arange(ROWS)
        file.create_dataset(
            "g/z", data=pictures(ROWS, 6, 7, 3), chunks=(4, 6, 7, 3), compression="lzf"
        )
        file["big"], file["text"] = np.arange(ROWS, dtype=">i4"), [f"t{n}" for n in range(ROWS)]


class Data(Dataset):
    def __init__(self, root):
        rng = np.random.default_rng(1)
        self.root, self.calls, self.log, self.handle = root, 0, [], None
        self.x, self.y = rng.random((ROWS + 6, 4)), rng.integers(0, 5, ROWS)
        self.t, self.pixels = (
            torch.from_numpy(rng.random((ROWS, 3, 6, 7), "f4")),
            pictures(ROWS, 12, 13, 3),
        )
        self.paths = sorted(map(str, (root / "photos").glob("*/*.jpg")))
        self.names, self.labels = [str(n) for n in range(ROWS)], [n % 3 for n in range(ROWS)]
        self.frame = pd.DataFrame(
            {"a": self.x[:ROWS, 0], "b": self.x[:ROWS, 1].astype("f4"), "y": self.y + 2**55}
        )
        self.listing = pd.DataFrame(
            {"path": self.paths, "label": self.y}, index=np.arange(ROWS)[::-1]
        )
        self.transform = T.Compose([T.RandomResizedCrop(16), T.RandomHorizontalFlip(), *FLOATS])

    def __len__(self):
        return ROWS

    def between_epochs(self):
        """Changes everything, some of it in place."""
        self.x *= 2
        self.t, self.labels[3] = self.t + 1, 9
        self.frame.loc[2, "a"] = -5.0
        self.transform.transforms[1].p = 0.9
        self.paths.reverse()


class Opened(Data):
    def __init__(self, root):
        super().__init__(root)
        self.file = h5py.File(root / "a.h5", "r")
        self.images = self.file["g"]["z"]


@lifted
class Pairs(Data):
    def __getitem__(self, i):
        return self.x[i], self.y[i]


@lifted
class Tensors(Data):
    def __getitem__(self, idx):
        if torch.is_tensor(idx):
            idx = idx.tolist()
        return {"x": self.t[idx], "label": self.labels[idx], "name": self.names[idx], "i": idx}


@lifted
class Windows(Data):
    def __getitem__(self, i):
        end = i + 4
        return torch.FloatTensor(self.x[i:end]), self.x[end : end + 2, 1:3], self.x[end + 1, 0]


@lifted
class Casts(Data):
    def __getitem__(self, i):
        x = torch.from_numpy(self.pixels[i]).permute(2, 0, 1).float() / 255
        return (
            (x - 0.5) * SCALE,
            torch.tensor(self.y[i], dtype=torch.long),
            int(self.y[i]),
            float(self.x[i, 0]),
        )


@lifted
class Reshapes(Data):
    def __getitem__(self, i):
        x = self.pixels[i].astype(np.float32).transpose(2, 0, 1)
        return (
            x[None, ::2].reshape(3, -1),
            np.expand_dims(self.x[i], 0).T,
            self.t[i].view(-1).unsqueeze(1),
        )


@lifted
class Standardised(Data):
    def __getitem__(self, i):
        x = self.x[i]
        return (x - x.mean()) / (x.std() + 1e-8), (x - self.x[0]) / self.x[1]


@lifted
class Indirect(Data):
    def __getitem__(self, i):
        return (
            self.x[self.labels[i]],
            self.x[-i],
            self.x[self.y[i] - 3],
            self.x[(i * 7) % 5],
            1.5,
            "text",
        )


@lifted
class Helpers(Data):
    @property
    def rows(self):
        return self.x

    @staticmethod
    def scaled(x, by=2, *, shift=0):
        return x * by + shift

    def __getitem__(self, i):
        sample = dict(x=self.scaled(self.rows[i], shift=1))  # noqa: C408
        sample["parts"] = []
        for column in range(2):
            sample["parts"].append(self.x[i, column])
        return sample


@lifted
class Inherited(Pairs):
    def __getitem__(self, i):
        x, y = super().__getitem__(i)
        return x, y, i


@lifted
class Wrapping(Data):
    def __init__(self, root):
        super().__init__(root)
        self.inner = torch.utils.data.Subset(Pairs(root), list(range(ROWS))[::-1])

    def __getitem__(self, i):
        return *self.inner[i], self.t[i]


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args, **keywords):
        return function(*args, **keywords)

    return wrapper


@lifted
class Decorated(Data):
    @passing_on
    def __getitem__(self, i):
        return self.x[i]


@lifted
class FrameValues(Data):
    def __getitem__(self, i):
        return torch.tensor(self.frame.iloc[i, :-1].values, dtype=torch.float32), self.frame.iloc[
            i, -1
        ]


@lifted
class FrameRow(Data):
    def __getitem__(self, i):
        row = self.frame.iloc[i]  # its int becomes a float, and is rounded
        return row["y"], row.b, row[["b", "a"]].to_numpy(dtype="f4"), row.iloc[0], row.values


@lifted
class FrameLabels(Data):
    def __getitem__(self, i):
        frame = self.listing
        return (
            frame.loc[i, "path"],
            frame["label"][i],
            frame.label.iloc[i],
            frame.at[i, "label"],
            frame.iloc[i]["label"],
        )


@lifted
class Hdf5(Opened):
    def __getitem__(self, i):
        return (
            self.images[i],
            self.file["y"][i],
            self.file["x"][i : i + 3, 1],
            self.file["x"][-i, :, ::2],
        )


@lifted
class Hdf5EachTime(Data):
    def __getitem__(self, i):
        with h5py.File(self.root / "a.h5", mode="r") as file:
            return {key: torch.as_tensor(file[key][i]) for key in ("x", "y", "g/z")}


@lifted
class Saved(Data):
    def __getitem__(self, i):
        x = torch.load(f"{self.root}/{self.names[i]}.pt", map_location="cpu")
        return FLOATS[1](x), torch.Tensor([self.labels[i]])


@lifted
class SavedDicts(Data):
    def __getitem__(self, i):
        saved = torch.load(self.root / ("dict%d.pt" % i))  # noqa: UP031
        return saved["x"], saved["rest"]


@lifted
class SavedArrays(Data):
    def __getitem__(self, i):
        return torch.from_numpy(
            np.load(os.path.join(self.root, str(i) + ".npy")).transpose(2, 0, 1)
        ).float()


@lifted
class Photos(Data):
    def __getitem__(self, i):
        image = open_image(self.paths[i]).convert("RGB")
        if self.transform:
            image = self.transform(image)
        return image, Path(self.paths[i]).stem


@lifted
class PhotosInFiles(Data):
    def __getitem__(self, i):
        with open(self.listing.iloc[i].path, "rb") as file:
            image = Image.open(file)
            if image.mode != "RGB":
                image = image.convert("RGB")
            return self.transform(image)


@lifted
class PhotosToArrays(Data):
    def __getitem__(self, i):
        image = Image.open(self.paths[i]).convert("L").resize((9, 7))
        return (
            np.array(
                image,
            )
            / 255.0
        )


@lifted
class TwoViews(Data):
    def __getitem__(self, i):
        image = Image.fromarray(self.pixels[i])
        return self.transform(image), self.transform(image)


@lifted
class UnusedView(Data):
    def __getitem__(self, i):
        self.transform(Image.fromarray(self.pixels[i]))
        return self.x[i]


@lifted
class AnyMode(Data):
    def __getitem__(self, i):
        return self.transform(Image.open(self.root / f"{i}.png").convert("RGB"))


@lifted
class Guarded(Data):
    def __getitem__(self, i):
        try:
            return self.x[i]
        except IndexError:
            return self.x[0]


@lifted
class Folder(datasets.ImageFolder):
    def __init__(self, root):
        super().__init__(
            root / "photos", v2.Compose([v2.Resize(20), v2.RandomCrop(16), v2.ToImage()])
        )

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image, label, self.samples[index][0]


@trap
class Counting(Data):
    def __getitem__(self, i):
        self.calls += 1
        return self.x[i], self.calls


@trap
class Logging(Data):
    def __getitem__(self, i):
        x = self.x[i]
        self.log.append(i)
        return x, len(self.log)


@trap
class LoggingThroughAlias(Data):
    def __getitem__(self, i):
        log = self.log
        log += [i]
        return self.x[i]


@trap
class Printing(Data):
    def __getitem__(self, i):
        print(i)
        return self.x[i]


@trap
class Caching(Data):
    def __getitem__(self, i):
        if self.handle is None:
            self.handle = {}
        if i % 3 not in self.handle:
            self.handle[i % 3] = self.x[i]
        return self.handle[i % 3]


@trap
class OpenedOnFirstUse(Data):
    def __getitem__(self, i):
        if self.handle is None:
            self.handle, self.calls = h5py.File(self.root / "a.h5", "r"), self.calls + 1
        return self.handle["x"][i]


@trap
class InPlace(Data):
    def __getitem__(self, i):
        x = self.x[i]
        x -= 1
        return x


@trap
class ItemAssigned(Data):
    def __getitem__(self, i):
        x = self.x[i]
        x[0] = i
        return x


@trap
class InPlaceMethod(Data):
    def __getitem__(self, i):
        return self.t[i].mul_(2)


@trap
class InPlaceTransform(Data):
    def __getitem__(self, i):
        return T.Normalize([0.5], [2], inplace=True)(self.t[i])


@trap
class OutArgument(Data):
    def __getitem__(self, i):
        return np.sqrt(self.x[i], self.x[i]), np.clip(self.x[i], 0, 0.9, out=self.x[i])


@trap
class Aliased(Data):
    def __getitem__(self, i):
        x = self.t[i]
        return x, x, x[0]


@trap
class SharedBuffer(Data):
    def __getitem__(self, i):
        self.x[-1] = self.x[i]
        return self.x[-1]


@trap
class TypeVaries(Data):
    def __getitem__(self, i):
        return self.x[i].astype("f4") if i % 5 == 4 else self.x[i], [1, 2.5][i % 7 == 6]


@trap
class OutOfRange(Data):
    def __getitem__(self, i):
        return self.y[i + 1]


@trap
class WindowsRunOut(Data):
    def __getitem__(self, i):
        return self.x[i + 5 : i + 9], self.x[i - 2 : i].sum()


@trap
class Overflowing(Data):
    def __getitem__(self, i):
        return self.x[i], (i + 2**40) * 2**40 % 1000, torch.tensor(i * 20, dtype=torch.int8)


@trap
class DividingByZero(Data):
    def __getitem__(self, i):
        return self.x[10 // (i - 7)]


@trap
class ScalarTypes(Data):
    def __getitem__(self, i):
        return (
            self.t[i] * torch.tensor(self.x[i, 0]),
            torch.Tensor(self.y[i] + 1).zero_().sum(),
            self.y[i, ...],
        )


@trap
class MixedCells(Data):
    def __init__(self, root):
        super().__init__(root)
        self.frame["c"] = [1, 2.5, True, 4, None, 6, 7] * 2
        self.frame["d"] = pd.array([*range(13), None], "Int64")

    def __getitem__(self, i):
        return repr(self.frame.iloc[i]["c"]), str(self.frame.iloc[i, 3]), str(self.frame["d"][i])


@trap
class UnusualHdf5(Opened):
    def __getitem__(self, i):
        return self.file["big"][i], self.file["text"][i]


@trap
class Retrying(Data):
    def __getitem__(self, i):
        try:
            return np.load(self.root / f"{i + 3}.npy")
        except FileNotFoundError:
            self.calls += 1
            return self[i - 5]


@trap
class OddFiles(Data):
    def __getitem__(self, i):
        return torch.load(self.root / f"odd{i}.pt")


@trap
class UnconvertedModes(Data):
    def __getitem__(self, i):
        return FLOATS[0](Image.open(self.root / f"{i}.png"))


@trap
class MissingPhoto(Data):
    def __getitem__(self, i):
        return self.transform(Image.open(self.paths[i].replace("09", "99")).convert("RGB"))


@trap
class OpenedButUnused(Data):
    def __getitem__(self, i):
        Image.open(self.paths[i].replace("09", "99"))
        return self.x[i]


@trap
class EveryGenerator(Data):
    def __getitem__(self, i):
        return (
            self.x[i] + random.random(),
            self.t[i] + torch.rand(1),
            self.y[i] + np.random.randint(9),
        )


@trap
class DrawsBetweenTransforms(Data):
    def __getitem__(self, i):
        image = Image.open(self.paths[i]).convert("RGB")
        return self.transform(image), torch.rand(1), self.transform(image), image.info["jfif"]


@trap
class TransformOfATransform(Data):
    def __getitem__(self, i):
        return self.transform.transforms[1](self.transform(Image.fromarray(self.pixels[i])))


@trap
class OwnTransform(Data):
    def __getitem__(self, i):
        self.calls += 1
        return T.Compose([self.transform, lambda x: x + self.calls])(
            Image.open(self.paths[i]).convert("RGB")
        )


@trap
class CountedLoads(Data):
    def load(self, name):
        self.calls += 1
        return torch.load(self.root / name).add_(1)

    def __getitem__(self, i):
        return self.load(f"{i}.pt")


@trap
class Shadowing(Data):
    def __getitem__(self, i, int=lambda x: -x):
        torch = np
        return torch.abs(self.x[i]), int(self.y[i])


@trap
class PrivateNames(Data):
    def __init__(self, root):
        super().__init__(root)
        self.__x = self.x * 3
        setattr(self, "__x", self.x)

    def __getitem__(self, i):
        return self.__x[i]


@trap
class CountingProperty(Data):
    @property
    def rows(self):
        self.calls += 1
        return self.x

    def __getitem__(self, i):
        return self.rows[i]


@trap
class GrowingDict(Data):
    def __init__(self, root):
        super().__init__(root)
        self.log = collections.defaultdict(int)

    def __getitem__(self, i):
        return self.x[i], self.log[i], len(self.log)


class Noisy(list):
    def __getitem__(self, i):
        return random.random()


@trap
class ListSubclass(Data):
    def __getitem__(self, i, noisy=Noisy()):  # noqa: B008
        return self.x[i], noisy[i]


@trap
class PerWorker(Data):
    def __getitem__(self, i):
        info = get_worker_info()
        return self.x[i], info is None or info.dataset is self


Sample = collections.namedtuple("Sample", "x y")


@trap
class Named(Data):
    def __getitem__(self, i):
        return Sample(self.x[i], self.y[i])


@trap
class Strided(Data):
    def __init__(self, root):
        super().__init__(root)
        self.t = torch.rand(300, ROWS, generator=torch.Generator().manual_seed(0)).T

    def __getitem__(self, i):
        return self.t[i].sum(), self.t[i].flatten()


Record = collections.namedtuple("Record", "flip weight")


@lifted
class Records(Data):
    def __init__(self, root):
        super().__init__(root)
        self.records = [Record(n == 5, n / 2) for n in range(ROWS)]

    def __getitem__(self, i):
        if not 0 <= i < len(self):
            raise IndexError(i)
        return (
            self.t[i].permute(1, 2, 0).contiguous().view(-1),
            self.records[i].weight,
            self.records[i][0],
        )


@trap
class RareFlag(Records):
    def __getitem__(self, i):
        return self.x[i] if self.records[i].flip else -self.x[i], 1 if self.x[
            i, : i % 9
        ].size else 0


@trap
class MissingCategory(Data):
    def __init__(self, root):
        super().__init__(root)
        self.frame = pd.DataFrame({"c": pd.Categorical([1] * 13 + [None]), "a": range(ROWS)})

    def __getitem__(self, i):
        return torch.tensor(self.frame.iloc[i].values, dtype=torch.float32)


@trap
class ModeAfterConverting(Data):
    def __getitem__(self, i):
        image = Image.open(self.root / f"{[0, 1][i == 5]}.png")
        return FLOATS[0](image.convert("RGB")), image.mode


@trap
class SharedInFile(Data):
    def __getitem__(self, i):
        saved = torch.load(self.root / ("shared.pt" if i == 5 else f"dict{i}.pt"))
        saved["x"] += 1
        return saved["rest"][0].float().sum()


@trap
class MeanOfChannelsLast(Data):
    def __getitem__(self, i):
        return (T.PILToTensor()(Image.open(self.paths[i]).convert("RGB")) / 255).mean()


@lifted
class CroppedViews(Data):
    def __getitem__(self, i):
        return (self.crop(self.t[i]),)

    crop = T.CenterCrop(4)


@lifted
class ChannelsLast(Data):
    """Each part is dense, but does not lie in memory in the order of its axes."""

    def __getitem__(self, i):
        tensor = torch.from_numpy(self.pixels[i]).permute(2, 0, 1).float()
        return tensor, (self.pixels[i].T * 2, self.t[i][None].permute(0, 3, 1, 2) * 2)


@lifted
class ChannelsLastImages(Data):
    def __getitem__(self, i):
        return (self.to_floats(Image.open(self.paths[i]).convert("RGB")),)

    to_floats = v2.Compose([v2.Resize((30, 24)), v2.ToImage(), v2.ToDtype(torch.float32)])


@lifted
class NewAxes(Data):
    def __getitem__(self, i):
        return self.x[i][None], self.x[i][..., None]


@lifted
class FrameWindows(Data):
    def __getitem__(self, i):
        i = i % 10
        window = self.frame.iloc[i : i + 4]
        return (
            window.values,
            window[["b", "a"]].to_numpy("f4"),
            window["y"].values,
            self.frame.iloc[i : i + 3, 1:2].values,
            self.frame.a.iloc[i + 1 : i + 3].to_numpy(),
        )


@lifted
class FrameWithText(Data):
    def __init__(self, root):
        super().__init__(root)
        self.frame = self.frame.assign(name=self.names)

    def __getitem__(self, i):
        row = self.frame.iloc[i]
        return (
            row[["a", "y", "b"]].values.astype(np.float32),
            np.array(row[["b"]].values, dtype=float),
            self.frame.loc[i, ["y"]].to_numpy(dtype="f4"),
        )


@trap
class IntsOfAFrameWithText(FrameWithText):
    def __getitem__(self, i):
        return self.frame.iloc[i][["a", "y"]].values.astype(np.int64)


@trap
class WindowsOfNullableInts(Data):
    def __init__(self, root):
        super().__init__(root)
        self.series = pd.Series([*range(ROWS), None], dtype="Int64")

    def __getitem__(self, i):
        return self.series.iloc[i : i + 2].to_numpy().astype(float)


@trap
class WindowsPastTheEnd(Data):
    def __getitem__(self, i):
        return self.frame.iloc[i : i + 4].values.sum(0)


@lifted
class Functional(Data):
    def __getitem__(self, i):
        image = TF.resize(Image.open(self.paths[i]), 40, T.InterpolationMode.BICUBIC)
        image = TF.center_crop(image, (32, 30))
        return TF.normalize(TF.to_tensor(image), [0.5] * 3, std=(1, 2, 3)), TF.pil_to_tensor(image)


@trap
class FunctionalByRow(Data):
    def __getitem__(self, i):
        return TF.normalize(self.t[i], [i, 1, 2], [1, 2, 3])


@trap
class FunctionalInPlace(Data):
    def __getitem__(self, i):
        return TF.normalize(self.t[i], [0, 1, 2], [1, 2, 3], True)


@lifted
class ConvertedIfNeeded(Data):
    def __getitem__(self, i):
        image = Image.open(self.root / f"{i}.png")
        if image.mode != "RGB":
            image = image.convert("RGB")
        return (TF.to_tensor(image),)


@trap
class ConvertedToAnotherMode(Data):
    def __getitem__(self, i):
        image = Image.open(self.root / f"{i}.png")
        if image.mode != "RGB":
            image = image.convert("L")
        return TF.to_tensor(image)[0]


@lifted
class ChosenLabels(Data):
    def __getitem__(self, i):
        name, weight = self.names[i], 0.5
        if name.startswith("1"):
            label = 1
        elif name == "3":
            label = i
        else:
            label = -1
        if self.y[i] > 2:
            weight = 2.0
        return self.x[i] * 2, label, weight, "odd" if i % 2 else name, 1 if i > 5 else 0.5


@trap
class ChosenArrays(Data):
    def __getitem__(self, i):
        zeros, ones = np.zeros(2), np.ones(2)
        return self.x[i] * 2, ones if i % 3 else zeros


@trap
class DrawsInALaterCondition(Data):
    def __getitem__(self, i):
        return self.x[i], 1 if i % 2 else 2 if self.flip(self.t[i])[0, 0, 0] > 0.5 else 3

    flip = T.RandomHorizontalFlip()


@lifted
class DrawsInTheFirstCondition(DrawsInALaterCondition):
    def __getitem__(self, i):
        label = 0
        if self.flip(self.t[i])[0, 0, 0] > 1e9 or i % 2:
            label = 1
        return self.x[i] * 2, label


@lifted
class AppendsInACondition(Data):
    def __getitem__(self, i):
        label, seen = 0, []
        if seen.append(i) or i % 2:
            label = 1
        return self.x[i] * 2, label, len(seen)


@lifted
class ScaledInPlace(Data):
    def __getitem__(self, i):
        path = self.root / f"{i}.npy"
        x = np.load(path).astype("f4")
        x -= 3
        x /= np.array([2, 3, 4], "f4")
        return (x,)


@trap
class InPlaceThroughAnAlias(Data):
    def __getitem__(self, i):
        x = self.x[i].copy()
        part = x[:2]
        x *= 3
        return x, part


@trap
class InPlaceInAHelper(Data):
    def __getitem__(self, i):
        x = self.x[i] * 2
        return x, self.halved(x)

    def halved(self, x):
        x /= 2
        return x


@trap
class InPlaceWithoutACopy(Data):
    def __getitem__(self, i):
        x = np.array(self.x[i], copy=False)
        x *= 2
        return x


@trap
class InPlaceOnAContiguousView(Data):
    def __init__(self, root):
        super().__init__(root)
        self.t = self.t.transpose(1, 3)

    def __getitem__(self, i):
        x = self.t[i].transpose(0, 2).contiguous()
        x *= 2
        return x


@trap
class InPlaceByAWiderType(Data):
    def __getitem__(self, i):
        x = self.x[i].astype("f4")
        x *= self.x[0]
        return x


@lifted
class UnpackedRow(Data):
    def __getitem__(self, i):
        path, label = self.listing.iloc[i]
        image = Image.open(path).resize((9, 8))
        steps = T.Compose([T.RandomCrop(6), T.ToTensor(), T.Normalize(0.5, 0.5)])
        return steps(image), np.array(image, dtype=np.float32), np.eye(5)[label], label


@lifted
class DroppedAndCast(FrameWithText):
    def __getitem__(self, i):
        row = self.frame.iloc[i].drop("name")
        return row.astype("f4").values, row.drop(["y"]).astype(float).to_numpy()


@lifted
class LoadedToADevice(Data):
    def __getitem__(self, i):
        return (torch.load(self.root / f"{i}.pt", map_location=torch.device("cpu")),)


@lifted
class CheckedPaths(Data):
    def __getitem__(self, i):
        path = self.paths[i]
        if not os.path.exists(path) or not Path(path).is_file():
            raise FileNotFoundError(path)
        assert os.path.isfile(path) and Path(path).exists(), path
        image = Image.open(path, mode="r").convert("RGB")
        return self.transform(image), os.path.exists(self.root / f"{i + 7}.npy")


@trap
class FallbackPaths(Data):
    def __getitem__(self, i):
        path = self.root / f"{i + 3}.npy"
        if not os.path.isfile(path):
            path = self.root / "0.npy"
        return np.load(path)


@trap
class OpenedInAnotherWay(Data):
    def __getitem__(self, i):
        image = Image.open(self.paths[i], formats="r") if i % 2 else Image.open(self.paths[i], "w")
        return self.transform(image)


@lifted
class BothTransforms(Data):
    def __getitem__(self, i):
        return self.transforms(Image.open(self.paths[i], "r").convert("RGB"), self.labels[i])

    def __init__(self, root):
        super().__init__(root)
        target = T.Lambda(lambda label: label + 1)
        self.transforms = datasets.vision.StandardTransform(self.transform, target)


class Scale:
    def __call__(self, x):
        return x * SCALE


@lifted
class Lambdas(Data):
    steps = T.Compose(
        [
            T.Lambda(lambda image: image if image.mode == "RGB" else image.convert("RGB")),
            T.RandomResizedCrop(8),
            T.Compose([T.ToTensor(), v2.Lambda(lambda x: x * 2 - 1)]),
            Scale(),
            lambda x: x[:2],
            T.CenterCrop(6),
        ]
    )

    def __getitem__(self, i):
        return (self.steps(Image.open(self.root / f"{i}.png")),)


@lifted
class ConvertedByAnExpression(Data):
    def __getitem__(self, i):
        image = Image.open(self.root / f"{i}.png")
        return (TF.to_tensor(image.convert("L") if image.mode != "L" else image),)


@trap
class LambdaInPlace(Data):
    double = T.Compose([T.Lambda(lambda x: x.mul_(2))])

    def __getitem__(self, i):
        return self.double(self.t[i])


@trap
class LambdaThatDraws(Lambdas):
    steps = T.Compose([Lambdas.steps, T.Lambda(lambda x: x + torch.rand(1))])


@trap
class LambdaBetweenDraws(Lambdas):
    steps = T.Compose([Lambdas.steps, T.RandomCrop(4)])


@trap
class LambdaForSomeTypes(Data):
    of_arrays = v2.Lambda(lambda x: x * 2, np.ndarray)
    of_all = v2.Lambda(lambda x: x * 2)

    def __getitem__(self, i):
        return self.of_arrays(self.t[i]) if i < 7 else self.of_all((self.t[i],))[0]


class Wide(Data):
    def __init__(self, root):
        super().__init__(root)
        self.wide = pd.DataFrame(np.arange(ROWS * 300).reshape(ROWS, 300) % 256).add_prefix("c")
        self.many, self.some = list(self.wide.columns[1:]), self.wide.columns[3:9]
        self.frame = self.frame.assign(name=self.names)


@lifted
class ListsOfColumns(Wide):
    def __getitem__(self, i):
        row, mixed = self.wide.iloc[i], self.frame.iloc[i]
        return (
            row[self.many].values.astype("u1"),
            self.wide.loc[i, self.some].to_numpy("f4"),
            self.wide[self.some].iloc[i].values,
            row.loc[self.some].values,
            torch.tensor(row[self.some].tolist()),
            mixed[["a", "b"]].to_numpy().astype("f4"),
            torch.tensor(mixed[["b", "y"]].to_list()),
            mixed.values.tolist(),
        )


@trap
class LabelsThatAreNoPositions(Wide):
    def __getitem__(self, i):
        return self.wide.iloc[i].loc[0]


@lifted
class WhitePixels(Wide):
    def __getitem__(self, i):
        pixels = np.asarray(self.wide.iloc[i][44:]).reshape(16, 16).astype("uint8")
        return (FLOATS[0](Image.fromarray(pixels)),)


def joined(mark, name, *kinds):
    """Adds a `ConcatDataset` of these classes. All but the first give only some rows."""

    def make(root):
        first, *others = (kind(root) for kind in kinds)
        return ConcatDataset([first, *(Subset(each, range(9, 2, -1)) for each in others)])

    make.__name__ = name
    mark(make)


class Thumbnails(Data):
    steps = T.Compose([T.RandomCrop(16, 3), T.ColorJitter(0.3, 0.3), *FLOATS])

    def __getitem__(self, i):
        return self.steps(Image.fromarray(self.pixels[i])), "small"


class Centres(Data):
    steps = T.Compose([T.CenterCrop(16), *FLOATS])

    def __getitem__(self, i):
        return self.steps(Image.open(self.paths[i]).convert("RGB")), self.names[i]


class Singles(Data):
    def __getitem__(self, i):
        return self.x[i].astype("f4"), 7


class ChannelsFirstImages(ChannelsLastImages):
    to_floats = T.Compose([T.Resize((30, 24)), T.ToTensor()])


joined(lifted, "JoinedPairs", Pairs, Pairs, Singles)
joined(lifted, "JoinedDicts", Tensors, Tensors)
joined(lifted, "JoinedDraws", Photos, Centres, Thumbnails, Photos)
joined(lifted, "JoinedViews", TwoViews, TwoViews)
joined(lifted, "JoinedChannelsLast", ChannelsLastImages, ChannelsLastImages)
joined(trap, "JoinedLayouts", ChannelsLastImages, ChannelsFirstImages)
joined(trap, "JoinedLambdas", Lambdas, Lambdas)
joined(trap, "JoinedShapes", Pairs, Windows, Tensors)
joined(trap, "JoinedWithAnImpureOne", Pairs, Counting)
