"""A file for each row: .pt, NumPy, HDF5 and images; and tar shards."""

import io
import os
import tarfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import datasets
from torchvision.transforms import v2

import stoker
from stoker.formats.arrays.pt import files as pt
from stoker.storage import page_cache, ranges
from tests.support import ids, numbers, same, write_h5
from tests.vision_files import photo


def tensor(n, *shape):
    return torch.from_numpy(numbers(*(shape or (3, 4)), seed=n))


def everything(table):
    [batch] = stoker.DataLoader(table, len(table))
    return batch


def save_all(folder, items, **options):
    for number, item in enumerate(items):  # the length of a name moves the data
        torch.save(item, folder / f"{number}{'_' * 37 * (number % 3)}.pt", **options)
    return folder


TENSORS = {
    "plain": tensor,
    "bfloat16": lambda n: tensor(n).bfloat16(),
    "complex": lambda n: tensor(n) * 1j,
    "bool": lambda n: tensor(n) > 50,
    "scalar": lambda n: torch.tensor(n),
    "offset": lambda n: tensor(0, 9, 4)[n : n + 3],
    "transposed now and then": lambda n: tensor(n, 3, 3).T if n % 2 else tensor(n, 3, 3),
    "expanded": lambda n: tensor(n, 1, 4).expand(3, 4),
    "conj": lambda n: (tensor(n) * 1j).conj() if n % 2 else tensor(n) * 1j,
    "neg": lambda n: (tensor(n) * 1j).conj().imag,
    "parameter": lambda n: torch.nn.Parameter(tensor(n)),
    "sparse": lambda n: tensor(n).to_sparse(),
}


@pytest.mark.parametrize("kind", TENSORS)
@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_equal_torch_loads(tmp_path, system, kind, zipped):
    table = stoker.open(
        save_all(tmp_path, map(TENSORS[kind], range(5)), _use_new_zipfile_serialization=zipped)
    )
    expected = torch.stack([torch.load(path).to_dense().detach() for path in table["_file"]])
    for _ in range(2):
        same(everything(table)["data"], expected)


@given(st.lists(st.integers(0, 4200), min_size=1, max_size=3), st.data())
def test_tensors_that_move_from_file_to_file(tmp_path_factory, sizes, data):
    """Each read guesses that the largest lies where it did in the file before."""
    folder, items = tmp_path_factory.mktemp("moving"), []
    for n in range(6):
        items.append({f"t{k}": tensor(n + 9 * k, size + 1).byte() for k, size in enumerate(sizes)})
        torch.save(items[-1], folder / f"{n}{'_' * data.draw(st.sampled_from([0, 70, 200]))}.pt")
    names = data.draw(st.lists(st.sampled_from(list(items[0])), min_size=1, unique=True))
    expected = {name: torch.stack([item[name] for item in items]) for name in names}
    same(everything(stoker.open(folder).select(names)), expected)


def test_files_are_hinted_only_while_reads_wait_for_the_disk(tmp_path, monkeypatch):
    items = [tensor(n) for n in range(4)]
    column, hinted = stoker.open(save_all(tmp_path, items))["data"], []
    monkeypatch.setattr(ranges, "hint", lambda paths, files, *_: hinted.append(files.tolist()))
    monkeypatch.setattr(page_cache, "disk_reads", iter([0, 8, 8, 8, 8, 8]).__next__)
    for rows in ([0, 1], [3, 2], [1, 3]):
        same(column[rows], torch.stack(items)[rows].numpy())
    assert hinted == [[3, 2]]


@pytest.mark.parametrize("size", [4, 5000])
def test_a_file_with_another_appended_reads_as_in_torch(tmp_path, size):
    for n in range(3):
        torch.save(tensor(n, size), tmp_path / f"{n}.pt")
    with open(tmp_path / "1.pt", "ab") as file:
        file.write((tmp_path / "2.pt").read_bytes())
    same(everything(stoker.open(tmp_path))["data"][1], torch.load(tmp_path / "1.pt"))


def test_a_newer_dtype(tmp_path):
    items = [tensor(n).to(torch.uint16) for n in range(3)]
    same(everything(stoker.open(save_all(tmp_path, items)))["data"], torch.stack(items))


def test_nested_fields_and_scalars_are_read_without_parsing_each_file(tmp_path, monkeypatch):
    labels = [5, 300, 70_000, -2] * 5
    items = [
        {"x": tensor(n), "meta": {"y": y, "w": n / 7}, "pair": (tensor(n, 2), True)}
        for n, y in enumerate(labels)
    ]
    parsed, parse = [], pt._describe
    monkeypatch.setattr(pt, "_describe", lambda file: parsed.append(file) or parse(file))
    table = stoker.open(save_all(tmp_path, items))
    batches = [table[n] for n in range(20)]
    assert len(parsed) == 3
    batch = everything(table)
    assert list(batch) == list(batches[0]) == ["x", "meta/y", "meta/w", "pair/0", "pair/1"]
    same(batch["meta/y"], torch.tensor(labels))
    same(batch["meta/w"], torch.arange(20.0).double() / 7)
    same(batch["pair/0"], torch.stack([item["pair"][0] for item in items]))


def test_text_a_gpu_tag_and_no_checksums(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
    torch.serialization.set_crc32_options(False)
    try:
        save_all(tmp_path, [{"x": tensor(n), "name": "ab"[n]} for n in range(2)])
    finally:
        torch.serialization.set_crc32_options(True)
    same(
        everything(stoker.open(tmp_path)),
        {"x": torch.stack([tensor(0), tensor(1)]), "name": ["a", "b"]},
    )


def test_files_of_whole_batches_shuffle_row_by_row(tmp_path):
    save_all(tmp_path, [{"i": part} for part in torch.arange(50).split(16)])
    order = ids(stoker.DataLoader(stoker.open(tmp_path, rows=0), 8, True, seed=0))
    assert sorted(order) == list(range(50)) and len({row // 16 for row in order[:8]}) > 1


def test_differing_lengths_need_ragged_or_pad(tmp_path):
    items = [tensor(n, length, 2) for n, length in enumerate([3, 3, 5, 1])]
    table = stoker.open(save_all(tmp_path, items))
    with pytest.raises(stoker.DataError, match=r"2_+\.pt.*\(3, 2\).*\(5, 2\).*ragged=.*pad"):
        table[[2]]
    with pytest.raises(stoker.DataError, match="ragged="):
        table.select({"end": ("data", np.s_[-1:])}).pad("end")[[2]]
    ragged = stoker.open(tmp_path, ragged=["data"])
    same(everything(ragged)["data"], items)
    same(everything(ragged.subset([0, 1]))["data"], items[:2])
    same(
        everything(table.pad("data"))["data"],
        torch.nn.utils.rnn.pad_sequence(items, batch_first=True),
    )


def test_a_longer_list_is_not_cut_to_that_of_the_first_file(tmp_path):
    table = stoker.open(save_all(tmp_path, [{"b": [1, 2]}, {"b": [1, 2, 3]}]))
    for attempt in (lambda: table[1], stoker.DataLoader(table, 2).explain):
        with pytest.raises(stoker.DataError, match="lacks b/2.*as tensors"):
            attempt()


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def spoilt(tmp_path):
    for n in range(20):
        torch.save(torch.full((4,), float(n)), tmp_path / f"{n}.pt")
    (tmp_path / "0.pt").write_bytes((tmp_path / "0.pt").read_bytes()[:-30])
    torch.save(torch.zeros(4, dtype=torch.int32), tmp_path / "5.pt")
    torch.save(Bomb(str(tmp_path / "ran")), tmp_path / "9.pt")
    (tmp_path / "12.pt").write_bytes(b"")
    return stoker.open(tmp_path)


def test_each_bad_file_is_named(spoilt, tmp_path):
    for row, words in {0: "truncated", 5: "float32.*int32", 9: "run code", 12: "truncated"}.items():
        with pytest.raises(stoker.DataError, match=words) as caught:
            spoilt[[1, row]]
        assert caught.value.path == str(tmp_path / f"{row}.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "step", [lambda t: t, lambda t: t.map(dict), lambda t: t.map(dict).cache()]
)
@pytest.mark.parametrize("workers", [0, 2])
def test_bad_rows_are_replaced_repeatably_and_logged_once(spoilt, caplog, step, workers):
    loader = stoker.DataLoader(
        step(spoilt), 6, True, seed=0, on_error="replace", num_workers=workers
    )
    epochs = [loader.set_epoch(0) or [row[0] for row in ids(loader, "data")] for _ in range(2)]
    assert epochs[0] == epochs[1] and len(epochs[0]) == 20
    assert set(epochs[0]) == set(range(20)) - {0, 5, 9, 12}
    assert len(caplog.records) == 4


def test_replacing_gives_up_if_nearly_all_is_bad(spoilt):
    with pytest.raises(stoker.DataError, match="too many to replace"):
        list(stoker.DataLoader(spoilt.subset([0, 5, 9] * 20 + [1]), 8, on_error="replace"))


def test_a_whole_bad_batch_is_replaced(spoilt):
    table = spoilt.subset([0] * 100 + [1] * 900)
    assert ids(stoker.DataLoader(table, 100, on_error="replace"), "data") == [[1] * 4] * 1000


@pytest.mark.parametrize("workers", [0, 2])
def test_replacing_in_any_dataset(workers):
    class Flawed(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return {"i": index + 0 // (index % 5)}

        def __len__(self):
            return 20

    found = ids(stoker.DataLoader(Flawed(), 4, on_error="replace", num_workers=workers))
    assert len(found) == 20 and set(found) == {n for n in range(20) if n % 5}


@pytest.mark.parametrize("kind", ["npy", "npz", "npz compressed", "h5", "h5 gzip"])
def test_rows_file_for_numpy_and_hdf5(tmp_path, system, kind):
    x = numbers(6, 3, 4)
    for n, row in enumerate(x):
        path, row = (
            tmp_path / f"{n}.{kind[:3].strip()}",
            np.asfortranarray(row) if n == 2 else row.astype(">f4") if n == 4 else row,
        )
        if kind == "npy":
            np.save(path, row)
        elif "npz" in kind:
            (np.savez if kind == "npz" else np.savez_compressed)(path, data=row, y=n)
        else:
            write_h5(
                path, {"data": row, "y": [n]}, **({"compression": "gzip"} if "gzip" in kind else {})
            )
    table = stoker.open(tmp_path, rows="file")
    same(table[[4, 2, 2, 0, 5]]["data"], x[[4, 2, 2, 0, 5]])
    same(table["data"][[4, 2], 1:, 3], x[[4, 2], 1:, 3])
    assert kind == "npy" or table["y"][:].ravel().tolist() == list(range(6))


def test_no_file_is_opened_before_it_is_needed(tmp_path):
    torch.save(tensor(0), tmp_path / "0.pt")
    for n in range(1, 3000):
        (tmp_path / f"{n}.pt").touch()
    table = stoker.open(tmp_path).join({"y": np.arange(3000) * 2}, on="_stem", key=int)
    assert len(table) == 3000 and table["y"][2999] == 5998


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("RGB", "JPEG", {}),
        ("L", "JPEG", {"progressive": True}),
        ("CMYK", "JPEG", {}),
        ("RGBA", "PNG", {}),
        ("P", "PNG", {}),
        ("1", "PNG", {}),
        ("RGBA", "WEBP", {}),
        ("RGB", "BMP", {}),
        ("P", "GIF", {}),
        ("RGB", "TIFF", {}),
    ],
)
def test_images_equal_pillows_whatever_their_names(tmp_path, mode, kind, options):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo(37, 21).convert(mode).save(
        path := tmp_path / "a.jpg", kind, **options, **({"exif": exif} if kind == "JPEG" else {})
    )
    expected = torch.from_numpy(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1)
    same(everything(stoker.open(tmp_path)), {"image": expected[None]}, atol=2)
    assert len(stoker.open(path.rename(tmp_path / "nameless"))) == 1


def test_class_folders_and_differing_sizes(tmp_path):
    for number, name in enumerate(["c10", "c9", "B", "a [é]"] * 2):
        (tmp_path / name / "deep").mkdir(parents=True, exist_ok=True)
        photo(20 + number, 16).save(
            tmp_path / name / ("deep" * (number > 3)) / f"{number}.JPG", "JPEG"
        )
    (tmp_path / "B" / "Thumbs.db").write_text("no")
    table = stoker.open(tmp_path)
    assert dict(zip(table["_file"], table["label"], strict=True)) == dict(
        datasets.ImageFolder(str(tmp_path)).samples
    )
    with pytest.raises(stoker.DataError, match=r"\.JPG.*Resize"):
        everything(table)
    with pytest.raises(stoker.DataError, match=r"\.JPG.*Resize"):
        everything(table.transform("image", v2.ToImage()))
    for source in (table, table.cache()):
        assert everything(source.transform("image", v2.RandomResizedCrop(8)))["image"].shape == (
            8,
            3,
            8,
            8,
        )
    assert everything(table.crop("image", (4, 5)))["image"].shape == (8, 3, 4, 5)
    bad = tmp_path / "B" / "2.JPG"
    bad.write_bytes(bad.read_bytes()[:-20])
    for source in (table, table.transform("image", v2.Resize((8, 8)))):
        with pytest.raises(stoker.DataError, match=r"2\.JPG.*truncated"):
            source[:]


def write_tar(path, members, mode="w", **options):
    with tarfile.open(path, mode, **options) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_shards(tmp_path, system, form):
    photo(9, 7).save(buffer := io.BytesIO(), "PNG")
    for shard in range(2):
        stems = [f"{'long/' * 25}v1.0/é{shard}{n}" for n in range(3)]
        members = [
            (f"{stem}.{name}", content)
            for stem in stems
            for name, content in {"seg.PNG": buffer.getvalue(), "cls": stem[-2:].encode()}.items()
        ]
        write_tar(tmp_path / f"{shard}.tar", [("._junk.cls", b"x"), *members], format=form)
    table = stoker.open(tmp_path)
    assert list(table.fields) == ["seg.png", "cls"] and table["_stem"][4] == "é11"
    assert table["cls"][[5, 0]].tolist() == [b"12", b"00"]
    for source in (table, stoker.stream(tmp_path)):
        [batch] = stoker.DataLoader(source.transform("seg.png", v2.PILToTensor()), 6)
        same(batch["seg.png"][5], v2.PILToTensor()(photo(9, 7)))
        assert batch["cls"] == [b"00", b"01", b"02", b"10", b"11", b"12"]


def test_links_and_late_fields_in_tar_shards(tmp_path):
    with tarfile.open(write_tar(tmp_path / "a.tar", [("d/1.x", b"one")]), "a") as archive:
        for name, kind, target in [
            ("d/2.x", tarfile.SYMTYPE, "1.x"),
            ("3.x", tarfile.LNKTYPE, "d/1.x"),
        ]:
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, target
            archive.addfile(link)
    assert stoker.open(tmp_path / "a.tar")["x"][:].tolist() == [b"one"] * 3
    late = write_tar(tmp_path / "b.tar", [("1.x", b""), ("2.x", b""), ("2.y", b"")])
    with pytest.raises(stoker.DataError, match="field 'y'.*fields="):
        list(stoker.stream(late))


def test_bad_tar_shards(tmp_path):
    members = [("a.x", b"1" * 600), ("a.y", b"2"), ("b.x", b"3")]
    data = write_tar(tmp_path / "a.tar", members).read_bytes()
    with pytest.raises(stoker.DataError, match="a.tar, row 1, field 'y'.*b.y"):
        stoker.open(tmp_path / "a.tar")[:]
    for damaged in (data[:700], data[:1536], data[:1540] + b"?" + data[1541:]):
        (tmp_path / "b.tar").write_bytes(damaged)
        for attempt in (stoker.open, lambda path: list(stoker.stream(path, ["x"]))):
            with pytest.raises(stoker.DataError, match="b.tar.*(truncated|damaged)"):
                attempt(tmp_path / "b.tar")
    packed = write_tar(tmp_path / "c.tar.gz", members, "w:gz")
    with pytest.raises(stoker.DataError, match="stoker.stream"):
        stoker.open(packed)
    assert [row["x"][:1] for row in stoker.stream(packed, ["x"])] == [b"1", b"3"]
