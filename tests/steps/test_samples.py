"""`stoker.open(dataset)`."""

import collections
import pickle

import lmdb
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ChainDataset, Dataset, Subset, TensorDataset
from torchvision.datasets import CocoDetection, ImageFolder, wrap_dataset_for_transforms_v2
from torchvision.transforms import v2

import stoker
from tests.archives import write_classes, write_coco
from tests.support import check_loading, same
from tests.vision_files import encoded, paletted, textured

Pair = collections.namedtuple("Pair", "x y")


class Calling:
    """Map-style, without deriving from `Dataset`."""

    def __init__(self, function, length=9):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        assert type(index) is int
        return self.function(index)


@pytest.mark.parametrize(
    ("sample", "names"),
    [
        (lambda i: {"x": torch.full((2,), i / 2), "y": i, "z": f"n{i}"}, ["x", "y", "z"]),
        (lambda i: (np.full((2, 3), i, "u1"), i / 3, i > 2), ["0", "1", "2"]),
        (lambda i: [torch.tensor([i]), i], ["0", "1"]),
        (lambda i: Pair(np.float32(i), b"x" * i), ["x", "y"]),
        (lambda i: torch.tensor([i, 1], dtype=torch.bfloat16), ["data"]),
    ],
)
def test_batches_have_the_values_of_pytorchs(sample, names):
    table = stoker.open(dataset := Calling(sample))
    assert list(table.fields) == names
    for ours, theirs in zip(
        stoker.DataLoader(table, 4), torch.utils.data.DataLoader(dataset, 4), strict=True
    ):
        columns = theirs.values() if isinstance(theirs, dict) else theirs
        columns = [theirs] if names == ["data"] else columns
        same(list(ours.values()), [list(x) if isinstance(x, tuple) else x for x in columns])


def test_fields_are_chosen_renamed_and_reached_into():
    dataset = Calling(lambda i: (i, {"boxes": np.ones((i, 4)), "name": str(i)}))
    row = stoker.open(dataset, {"n": "0", "boxes": "1/boxes", "index": "_index"}, ragged="boxes")[3]
    same(row, {"n": np.int64(3), "boxes": np.ones((3, 4)), "index": np.int64(3)})
    with pytest.raises(TypeError, match="takes no option 'mode'"):
        stoker.open(dataset, mode="L")


def test_rows_of_several_lengths():
    dataset = Calling(lambda i: {"ids": list(range(i + 1))})
    with pytest.raises(stoker.DataError, match=r"ragged=\['ids'\] to stoker.open"):
        stoker.open(dataset)[:]
    table = stoker.open(dataset, ragged="ids").cache().pad("ids")
    assert table[[0, 2]]["ids"].tolist() == [[0, 0, 0], [0, 1, 2]]


class Records(Dataset):
    def __init__(self, path):
        self.path, self.database, self.calls = str(path), None, collections.Counter()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.calls[index] += 1
        self.database = self.database or lmdb.open(self.path, readonly=True, lock=False)
        with self.database.begin(buffers=True) as transaction:
            return {"image": bytes(transaction.get(b"%d" % index)), "label": index}


def test_an_lmdb_is_read_once_and_then_decoded_by_stoker(tmp_path):
    with lmdb.open(str(tmp_path)) as database, database.begin(write=True) as transaction:
        for number in range(8):
            transaction.put(b"%d" % number, encoded(textured(9, 7, number)))
    with pytest.raises(stoker.DataError, match="LMDB"):
        stoker.open(tmp_path / "data.mdb")
    table = stoker.open(dataset := Records(tmp_path)).cache().transform("image", v2.PILToTensor())
    [batch] = stoker.DataLoader(table, 8)
    same(batch["image"][5], v2.PILToTensor()(textured(9, 7, 5)))
    calls = dataset.calls.total()
    check_loading(table, lambda batch: batch["label"].tolist())
    assert dataset.calls.total() == calls


class Lazy(Dataset):
    def __init__(self, path):
        self.path, self.files = path, {}

    def __len__(self):
        return 2000

    def __getitem__(self, index):
        if "a" not in self.files:
            self.files["a"] = open(self.path, "rb", buffering=0)  # noqa: SIM115
        self.files["a"].seek(8 * index)
        return int.from_bytes(self.files["a"].read(8), "little")


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
def test_probes_leave_no_handle_for_workers_to_share(tmp_path):
    np.arange(2000).tofile(tmp_path / "a.bin")
    table = stoker.open(Subset(inner := Lazy(tmp_path / "a.bin"), range(2000))).map(dict)
    assert not inner.files
    batches = stoker.DataLoader(table, 100, num_workers=2)
    same(torch.cat([batch["data"] for batch in batches]), torch.arange(2000))


@pytest.mark.parametrize("disk", [None, False, "v1"])
def test_pil_images_stay_such_for_a_transform(tmp_path, disk):
    table = stoker.open(dataset := ImageFolder(write_classes(tmp_path)))
    table = table if disk is None else table.cache(disk)
    known = v2.Compose([v2.Resize((5, 5)), v2.PILToTensor()])
    for transform in (known, v2.Compose([lambda image: image.rotate(30), known])):
        [batch] = stoker.DataLoader(table.transform("0", transform), 6)
        same(batch["0"], torch.stack([transform(image) for image, _ in dataset]))


def test_a_palette_is_a_mask_and_modes_must_agree():
    indices = np.arange(12, dtype="u1").reshape(3, 4)
    table = stoker.open(Calling(lambda i: (textured(4, 3), paletted(indices))))
    row = table.transform("0", v2.RandomHorizontalFlip(1), masks="1")[0]
    same(row["1"], indices[None, :, ::-1])
    mixed = stoker.open(Calling(lambda i: Image.new("L" if i == 4 else "RGB", (2, 2))))
    with pytest.raises(stoker.DataError, match="row 4.*mode L.*convert"):
        mixed[:]


def test_a_random_dataset_draws_anew_and_cannot_be_cached():
    table = stoker.open(Calling(lambda i: torch.rand(())))
    loader = stoker.DataLoader(table, 3, num_workers=2, seed=0)
    assert len({x for _ in range(2) for batch in loader for x in batch["data"].tolist()}) == 18
    with pytest.raises(ValueError, match=r"open\(dataset\) is random"):
        table.cache()[0]


def test_one_label_does_not_mix_up_two_datasets():
    for offset in (0, 100):
        numbers = memoryview(bytes(range(offset, offset + 9)))  # which cannot be hashed
        assert stoker.open(Calling(numbers.__getitem__)).cache("v1")[2]["data"] == offset + 2


def test_it_is_a_table_like_any_other():
    table = stoker.open(TensorDataset(torch.arange(10), torch.arange(10) % 2))
    check_loading(pickle.loads(pickle.dumps(table)), lambda batch: batch["0"].tolist())
    train, _ = table.filter(lambda row: row["0"] > 1).split([0.5, 0.5], stratify="1")
    assert sorted(train["1"][:]) == [0, 0, 1, 1]


def test_what_cannot_be_a_table():
    with pytest.raises(TypeError, match="stoker.DataLoader"):
        stoker.open(ChainDataset([]))
    with pytest.raises(stoker.DataError, match="empty"):
        stoker.open(Calling(int, 0))
    with pytest.raises(stoker.DataError, match="row 5.*Dataset returned float64"):
        stoker.open(Calling(lambda i: 0.5 if i == 5 else i))[:]


class InOrder(Dataset):
    """Seeks only when it must, and reads ten rows at a time into one buffer."""

    def __init__(self, path, is_lazy):
        self.path, self.next, self.buffer = path, 0, np.zeros(10, "u1")
        self.file = None if is_lazy else open(path, "rb")  # noqa: SIM115

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.file = self.file or open(self.path, "rb")  # noqa: SIM115
        if (block := index // 10) != self.next - 1:
            if block != self.next:
                self.file.seek(10 * block)
            self.file.readinto(self.buffer)
            self.next = block + 1
        return self.buffer[index % 10]


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_probes_leave_a_readers_state_consistent(tmp_path, is_lazy):
    (tmp_path / "a.bin").write_bytes(bytes(range(100)))
    table = stoker.open(InOrder(tmp_path / "a.bin", is_lazy))
    assert table.cache("v1")["data"][:].tolist() == table["data"][:].tolist() == [*range(100)]


def test_one_label_does_not_mix_up_folds():
    base = TensorDataset(torch.arange(1000))
    for fold in (1, 3):
        rows = [row for row in range(1000) if row // 50 != fold]
        assert stoker.open(Subset(base, rows)).cache("v1")["0"][:].tolist() == rows


def test_an_image_with_a_palette_stays_one():
    image, resize = paletted(np.eye(6, dtype="u1") * 20), v2.Compose([v2.Resize(4), v2.ToImage()])
    table = stoker.open(Calling(lambda i: image)).cache().transform("data", resize)
    same(table[0]["data"], resize(image).numpy())


def test_a_dataset_may_fill_one_buffer_again_and_again():
    buffer = np.zeros(2)
    table = stoker.open(Calling(lambda i: buffer.fill(i) or buffer))
    assert table.cache()["data"][:, 0].tolist() == [*range(9)]


def test_the_targets_of_a_detection_dataset_go_through_a_transform(tmp_path):
    annotations = write_coco(tmp_path)
    dataset = wrap_dataset_for_transforms_v2(CocoDetection(tmp_path / "images", annotations))
    fields = {"image": "0", "boxes": "1/boxes", "labels": "1/labels"}
    table = stoker.open(dataset := Subset(dataset, [1, 2, 3]), fields, ragged="image").cache("v1")
    steps = v2.Compose([v2.CenterCrop(20), v2.SanitizeBoundingBoxes(), v2.ToImage()])
    [batch] = stoker.DataLoader(table.transform("image", steps, boxes="boxes", labels="labels"), 3)
    for row in range(3):
        _, target = steps(*dataset[row])
        same([batch["boxes"][row], batch["labels"][row]], [target["boxes"].data, target["labels"]])
