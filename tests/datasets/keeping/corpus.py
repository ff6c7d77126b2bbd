"""Datasets as people write them, and as they would to break a cache.

`skips` names the calls that a later epoch must not make again, but for one row that is checked.
"""

import functools
import json
import os
import random
import warnings

import cv2
import h5py
import librosa
import nibabel
import numpy as np
import pydicom
import soundfile
import torch
import torchvision.transforms as T
import torchvision.transforms.functional as F
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage
from scipy.io import wavfile
from torch.utils import data
from torchvision.transforms import v2
from transformers import PreTrainedTokenizerFast

from tests.datasets.keeping.comparing import ROWS, rest

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Files(data.Dataset):
    skips, writes = (), False

    def __init__(self, root):
        self.root, self.epoch, self.log = root, 0, []

    def __len__(self):
        return ROWS

    def path(self, i, suffix):
        random.Random(i)  # which keeps the function from being lifted
        return os.path.join(self.root, f"{i}.{suffix}")


class Photos(Files):
    skips = ("open", "convert")

    def __init__(self, root):
        super().__init__(root)
        jitter = T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8)
        steps = [T.Resize(80), T.RandomResizedCrop(72), T.RandomHorizontalFlip(), jitter]
        last = [T.ToTensor(), T.Normalize(MEAN, STD), T.Lambda(lambda t: t * 2 - 1)]
        self.transform = T.Compose(steps + last)

    def __getitem__(self, i):
        with open(self.path(i, "jpg"), "rb") as file:
            image = Image.open(file).convert("RGB")
        return self.transform(image), i


class GrowingPhotos(Photos):
    skips = ()

    def between_epochs(self):
        self.transform.transforms[0].size += 8 * (self.epoch % 2)


class HookedPhotos(Photos):
    skips = ()

    def between_epochs(self):
        self.transform.transforms[0].register_forward_hook(lambda *given: given[2].rotate(9))


class PhotosOfV2(Photos):
    def __init__(self, root):
        super().__init__(root)
        self.transform = v2.Compose([v2.RandomCrop(40), v2.ToImage(), v2.ToPureTensor()])


class Wrapped(Files):
    skips = ("open", "convert")

    def __init__(self, root):
        super().__init__(root)
        self.inner = data.Subset(data.ConcatDataset([Photos(root)] * 2), range(ROWS, 2 * ROWS))

    def __getitem__(self, i):
        image, label = self.inner[i]
        return image.flip(1), label


class Flip:
    def __call__(self, sample):
        if random.random() < 0.5:
            sample["image"], sample["mask"] = map(ImageOps.mirror, sample.values())
        left = random.randrange(9)
        return {name: sample[name].crop((left, 0, 70, 70)) for name in ("image", "mask")}


class Masks(Files):
    skips = ("open",)

    def __getitem__(self, i):
        sample = {"image": Image.open(self.path(i, "png")).convert("L")}
        sample["mask"] = Image.open(self.path(i, "mask.png"))
        left = random.randrange(9)
        for name in sample.copy() if self.epoch == 9 else ("image", "mask"):
            sample[name] = sample[name].crop((left, 0, 90, 90))
        sample = Flip()(sample)
        return F.to_tensor(sample["image"]), sample["mask"], np.asarray(sample["mask"])


class OpenedImages(Files):
    """The handle itself goes to other code, in each state that it can be in."""

    def __getitem__(self, i):
        with Image.open(self.path(i, "jpg")) as loaded:
            pixels = np.array(loaded)
        with Image.open(self.path(i, "png")) as unloaded:
            size = unloaded.size
        image = Image.open(self.path(i, "jpg"))
        random.random()
        same = F.resize(image, image.size[::-1])
        if self.epoch > 1:
            image.draft("RGB", (20, 20))
        return (
            pixels,
            loaded,
            size,
            unloaded.rotate(1) if i == self.epoch else 0,
            same is image,
            image,
        )


class DrawnOn(Files):
    skips = ("open",)

    def __getitem__(self, i):
        image = Image.open(self.path(i, "jpg")).convert("RGB")
        before = image.resize((70, 70))
        ImageDraw.Draw(image).line((0, 0, 60, 10 * self.epoch))
        image.info["epoch"] = self.epoch
        return before, image.resize((70, 70)), image


class Frames(Files):
    skips = ("open",)

    def __getitem__(self, i):
        frames = []
        for number in range(i, i + 3):
            frames.append(Image.open(self.path(number % ROWS, "jpg")).convert("RGB"))
        side = random.randrange(70, 90)
        frames = [frame.resize((side, side), Image.LANCZOS) for frame in frames]
        return torch.stack([F.to_tensor(frame) for frame in frames]), len(frames)


class OpenCv(Files):
    skips = ("imread",)

    def __getitem__(self, i):
        image = cv2.imread(self.path(i, "jpg"))
        assert image is not None and image.ndim == 3 and len(image) == image.shape[0]
        scaled = (image[:, :, ::-1].astype(np.float32) / 255 - MEAN) / np.array(STD)
        return scaled, cv2.resize(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), (99, 99))


class MissingFiles(Files):
    def __getitem__(self, i):
        if (image := cv2.imread(self.path(i + 6, "png"))) is None:
            try:
                return np.load(self.path(i + 3, "npy"))
            except FileNotFoundError:
                return np.load(self.path(i + 1, "npy"))
        return image


class Views(Files):
    skips = ("load",)

    def __getitem__(self, i):
        whole = np.load(self.path(i, "npy"))
        part, tensor, doubled = whole[::2].T, torch.from_numpy(whole), whole * 2
        part -= self.epoch
        whole.shape = -1
        return whole, part, tensor + 1, doubled, np.shares_memory(whole, part)


class WritesToArguments(Files):
    def __init__(self, root):
        super().__init__(root)
        self.log = [np.zeros(64, np.float32)]

    def __getitem__(self, i):
        a, b, c, d = [np.load(self.path(i, "npy")) for _ in range(4)]
        np.clip(a, 0.2, 0.4, a)
        np.sqrt(b, out=b)
        np.mean(c, 0, None, self.log[0])
        cv2.flip(d, 1, d[:])
        tensor = torch.from_numpy(np.load(self.path(i, "npy")))[None]
        F.normalize(tensor, [0.5], [0.1], True)
        return a + 1, b + 1, c, d + 1, tensor + 1, self.log[0].copy()


class SmallArguments(Files):
    def __getitem__(self, i):
        numbers = (np.load(self.path(i, "npy")) * 9).astype(np.int8)
        shift = [1] * 64
        shifted = numbers + shift
        shift[0] = self.epoch
        return numbers * [1, 1.0, True, np.int16(1)][self.epoch], shifted * self.epoch


class Archives(Files):
    skips = ("load", "__getitem__", "loadtxt", "zoom")

    def __getitem__(self, i):
        with np.load(self.path(i, "npz")) as archive:
            x, y = archive["x"], archive["y"]
        with open(self.path(i, "json")) as file:
            boxes = json.load(file)["boxes"]
        boxes.append(self.epoch)
        saved = torch.load(self.path(i, "pt"))
        return ndimage.zoom(x, 1.5), y, boxes, saved, np.loadtxt(self.path(i, "txt"))


class DecodedBytes(Files):
    skips = ("open", "read", "imdecode")

    def read(self, path):
        with open(path, "rb") as file:
            return file.read()

    def __getitem__(self, i):
        content = np.frombuffer(self.read(self.path(i, "jpg")), np.uint8)
        image = cv2.imdecode(content, cv2.IMREAD_COLOR).astype(np.float32) / 255
        return image[random.randrange(9) :], content if self.epoch == 3 else None


class UsedFiles(Files):
    def __getitem__(self, i):
        with open(self.path(i, "json")) as file:
            record = json.load(file)
            rest_of_it = file.read() if self.epoch > 1 else None
        with open(self.path(i, "jpg"), "rb") as photo:
            image = Image.open(photo)
        return (
            record,
            rest_of_it,
            file.closed,
            image.convert("L") if i == self.epoch else image.size,
        )


class Hdf5(Files):
    skips = ("File", "__getitem__")

    def __getitem__(self, i):
        with h5py.File(self.path(i, "h5"), "r") as file:
            scan = file["scan"]["x"]
            return scan[len(scan.shape) - 1], scan[:, :3], scan.shape


class ClosedHdf5(Files):
    def __getitem__(self, i):
        file = h5py.File(self.path(i, "h5"))
        scan = file["scan/x"]
        start = random.randrange(20)
        boxes = scan[:, start:], scan[random.randrange(3)]
        file.close()
        return boxes, bool(scan) if self.epoch > 1 else scan[0] if i == 3 else None


class Hdf5BeingWritten(Files):
    writes = True

    def __getitem__(self, i):
        with h5py.File(self.path(i, "h5"), "r") as file:
            return file["linked" if i % 2 else "scan/x"][:]

    def between_epochs(self):
        with h5py.File(self.path(1, "h5"), "a") as file:
            del file["linked"]
            file["linked"] = h5py.ExternalLink(self.path("other", "h5"), "x")
        with h5py.File(self.path("other", "h5"), "a") as file:
            file["x"][0] = self.epoch
        rest()


class Volumes(Files):
    skips = ("load", "get_fdata", "percentile")

    def __getitem__(self, i):
        image = nibabel.load(self.path(i, "nii.gz"))
        volume = image.get_fdata()
        low, high = np.percentile(volume[volume > 0], [1, 99])
        return (np.clip(volume, low, high) - volume.mean()) / volume.std(), image.affine


class HandlesThatRemember(Files):
    def __getitem__(self, i):
        scan, image = pydicom.dcmread(self.path(i, "dcm")), nibabel.load(self.path(i, "nii.gz"))
        scan.pixel_array[0] = image.get_fdata()[0] = self.epoch
        again = scan.pixel_array + 1, image.get_fdata() + 1
        if self.epoch < 2:
            return again
        return (
            again,
            *[np.copy(x) for x in map(getattr, [scan], ["pixel_array"])],
            (image,)[0].in_memory,
        )


class Sounds(Files):
    skips = ("read", "stft")

    def __getitem__(self, i):
        wave, rate = soundfile.read(self.path(i, "flac"))
        start = random.randrange(100)
        spectrum = librosa.stft(wavfile.read(self.path(i, "wav"))[1] / 32768, n_fft=256)
        return wave[start:], rate, np.abs(spectrum)


class RandomOffsets(Files):
    def __getitem__(self, i):
        return soundfile.read(self.path(i, "flac"), 5000, random.randrange(5000))


class OwnGenerator(Files):
    skips = ("load",)

    def __init__(self, root):
        super().__init__(root)
        self.rng = np.random.default_rng(0)

    def __getitem__(self, i):
        return np.load(self.path(i, "npy")) * self.rng.random()


class Texts(Files):
    skips = ("__call__", "encode")

    def __init__(self, root):
        super().__init__(root)
        file = str(root / "tokenizer.json")
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_file=file, pad_token="[PAD]")

    def __getitem__(self, i):
        text = f"a cat sat on mat {i}"
        tokens = self.tokenizer(text, padding="max_length", max_length=12, return_tensors="pt")
        tokens["input_ids"][0, 0] += self.epoch
        return {name: ids[0] for name, ids in tokens.items()}, self.tokenizer.encode(text)


class ChangingTokenizer(Texts):
    skips = ()

    def between_epochs(self):
        if self.epoch == 1:
            self.tokenizer.add_tokens(["mat"])
        self.tokenizer.padding_side = "left" if self.epoch == 2 else "right"


class WholeEncodings(Texts):
    skips = ()

    def __getitem__(self, i):
        self.tokenizer.truncation_side = random.choice(["left", "right"])
        tokens = self.tokenizer(f"a cat on row {i}", truncation=True, max_length=3)
        tokens["input_ids"].append(self.epoch)
        return (tokens, tokens.word_ids()) if self.epoch > 1 else tokens["input_ids"]


class RewrittenFiles(Files):
    writes = True

    def __getitem__(self, i):
        numbers = np.load(self.path(i, "npy")) + 1
        if self.epoch == 2:  # the file that this row has read, and the next one's
            for row in (i, (i + 1) % ROWS):
                np.save(self.path(row, "npy"), np.full((80, 64), i, np.float32))
        return numbers * (1 + self.epoch // 2)

    def between_epochs(self):
        status = os.stat(path := self.path(self.epoch, "npy"))
        np.save(path, np.zeros((80, 64), np.float32))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        rest()


class RemovedFiles(Files):
    writes = True

    def __getitem__(self, i):
        numbers = np.load(self.path(i, "npy"))
        if self.epoch == 2:
            os.remove(self.path(i, "npy"))
        return numbers + self.epoch // 2


class Settings(Files):
    def __getitem__(self, i):
        numbers = np.load(self.path(i, "npy")) * 3e38
        with np.errstate(over="raise" if self.epoch == 3 and i else "ignore"):
            larger = numbers * 9
        with warnings.catch_warnings(action="error" if self.epoch == 2 and i else "ignore"):
            logarithms = np.log(-numbers)
        torch.set_default_dtype(torch.float64 if self.epoch % 2 else torch.float32)
        try:
            return larger, logarithms, F.to_tensor(Image.open(self.path(i, "png")))
        finally:
            torch.set_default_dtype(torch.float32)


def traced(function):
    @functools.wraps(function)
    def wrapper(self, *args, **keywords):
        self.log.append(len(args))
        return function(self, *args, **keywords)

    return wrapper


def types_of(*values):
    return [type(value).__name__ for value in values]


class Syntax(Photos):
    """Whatever could let other code see a variable."""

    skips = ()

    @traced
    def __shrunk(self, image, *others, side=70, **unused):
        return image.resize((side, side)), others, unused

    def __getitem__(self, i):
        image, label = super().__getitem__(i)
        first, second = [Image.open(self.path(i, name)).convert("L") for name in ("jpg", "png")]
        self.log.append(types_of(self.__shrunk(first, second, third=second)[0]))
        numbers = np.load(self.path(i, "npy"))
        later = (lambda: numbers + 1, (type(x) for x in [first, numbers]))
        items = [np.load(self.path(i, "npy")), 1]
        items += [items, *items]
        match {"x": (loaded := np.load(self.path(i, "npy")))}:
            case {"x": np.ndarray() as same} if same is loaded:
                self.log.append(f"{loaded.sum():.2f} {list(later[1])} {len(items)}")
        return image, label, later[0](), items[2] is items, isinstance(first, Image.Image)


class LooksAtItsFrame(Files):
    def __getitem__(self, i):
        numbers = np.load(self.path(i, "npy"))
        return types_of(*locals().values()), numbers


class Idioms(Files):
    def __getitem__(self, i):
        points = np.load(self.path(i, "npy"))
        np.random.shuffle(points)
        ids = list(range(i, 2999))
        return points, torch.tensor(ids), torch.FloatTensor(ids), torch.tensor(list(points))


CLASSES = [each for each in list(vars().values()) if isinstance(each, type) and each is not Files]
CLASSES = [each for each in CLASSES if issubclass(each, Files)]
