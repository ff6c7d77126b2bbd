"""Runs the Python in the README and the docs, the recipes against plain h5py, and the examples."""

import bz2
import io
import json
import runpy
import sqlite3
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import stoker
from stoker.media.image.canvas import Canvas
from stoker.media.image.draws import Draws
from stoker.media.image.pixels import Form, Pixels
from tests import vision_files
from tests.archives import pack, write_coco, write_zip
from tests.formats.helpers import write_tar
from tests.media import files as media
from tests.pages import ROOT, run
from tests.servers import Server
from tests.support import ids, numbers, same, write_h5

TOKENS = 3_000_000_000


def write_images(jpeg):
    for path in (
        "photos/train/cat/0.png",
        "photos/train/dog/0.png",
        "photos/val/dog/0.png",
        "images/a.png",
    ):
        Path(path).parent.mkdir(parents=True)
        vision_files.photo(40, 30).save(path)
    for folder in ("masks", "hub"):
        Path(folder).mkdir()
    vision_files.photo(40, 30).quantize(5).save("masks/a.png")
    Path("labels.csv").write_text("path,label\ntrain/cat/0.png,0\nval/dog/0.png,1\n")
    rows = [
        {"file": "a.png", "boxes": boxes}
        for boxes in ([[0, 0, 20, 15.0]], [], [[0, 0, 40, 30]] * 2)
    ]
    Path("boxes.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pq.write_table(pa.table({"image": [{"bytes": jpeg, "path": None}] * 2}), "hub/0.parquet")
    write_h5("camera.h5", {"camera": np.array([jpeg] * 4)})


def write_media():
    lines = []
    for number, name in enumerate(["cat/0.wav", "cat/1.flac", "dog/2.mp3"]):
        media.write_sound(Path("sounds", name), 11_025 * (number + 1), 22_050, 2, seed=number)
        lines.append(json.dumps({"path": name, "duration": (number + 1) / 2, "text": name}))
    Path("manifest.jsonl").write_text("\n".join(lines))
    Path("robot/data").mkdir(parents=True)
    for number, name in enumerate(["run/0.mp4", "sit/1.mp4"]):
        media.write_video(Path("actions", name), 30 + number, (32, 32 + 16 * number))
        media.write_video(Path(f"robot/videos/{number}.mp4"), 5 + number, seed=number)
        steps = [[number, step] for step in range(5 + number)]
        pq.write_table(pa.table({"state": steps, "action": steps}), f"robot/data/{number}.parquet")
        scan = numbers(20, 20, 6 + 9 * number, dtype="i2", seed=number)
        mask = np.zeros(scan.shape, "u1")
        mask[3, 17, 4] = 1
        media.write_volume(Path(f"imagesTr/case{number}.nii.gz"), scan)
        media.write_volume(Path(f"labelsTr/case{number}.nii.gz"), mask)


def write_tables():
    import zarr

    from tests.formats.helpers import cells

    rows = np.arange(50)
    columns = {
        "age": rows,
        "income": np.where(rows % 9, rows * 1e3, np.nan),
        "churned": rows % 5 == 0,
    }
    columns |= {"city": ["Oslo", None, "Lima", "Pune", "Lima"] * 10, "plan": rows % 2 * 10}
    pd.DataFrame(columns).to_parquet("customers.parquet")
    dates = pd.date_range("2024-01-01", periods=90).repeat(2)
    sales = pd.DataFrame(
        {"date": dates, "shop": list("ab") * 90, "sales": range(180), "price": 0.5}
    )
    Path("sales").mkdir()
    for month, own in sales.groupby(dates.month):
        own.to_parquet(f"sales/{month}.parquet", index=False)
    Path("atlas").mkdir()
    for number in range(4):
        data = cells(6, kinds=("B", f"T{number}"))
        data.obs = data.obs.rename(columns={"kind": "cell_type"}).assign(donor=f"d{number}")
        data.write_h5ad(f"atlas/{number}.h5ad")
    zarr.open_group("weather.zarr").create_array("t2m", data=numbers(4, 3))


def write_downloads(jpeg):
    import lmdb
    from pydicom.examples import ct

    pack(Path("photos"), Path("photos.zip"))
    write_zip("labels.csv.zip", {"labels.csv": Path("labels.csv").read_text()})
    write_tar("shards.tar.gz", [("a.jpg", jpeg), ("a.cls", b"7")], "w:gz")
    annotations = write_coco(Path("coco")).read_text()
    write_zip("annotations.zip", {"annotations/instances_train.json": annotations})
    pack(Path("coco/images"), Path("train.zip"), "train/")
    Path("dicom").mkdir()
    ct.save_as("dicom/0.dcm")
    with lmdb.open("photos.lmdb") as database, database.begin(write=True) as transaction:
        for number in range(4):
            transaction.put(b"%d" % number, jpeg)
    with closing(sqlite3.connect("reviews.db")) as database:
        database.executescript("create table reviews as select 'good' as text, 5 as stars")


def write_corpus():
    from tests.integrations.helpers import make_tokenizer

    (tokenizer := make_tokenizer()).eos_token = "g"
    tokenizer.save_pretrained("my-tokenizer")
    Path("articles.jsonl").write_text(
        "\n".join(json.dumps({"text": "a b " * n}) for n in range(30))
    )
    for name in ("web.bin", "code.bin"):
        numbers(5000, dtype="u2").tofile(name)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("tensors", "shards", "corpus", "weather", "scans"):
        Path(folder).mkdir()
    write_h5(
        "fragments.h5",
        {"images": numbers(1000, 3, 32, 32, dtype="u1"), "labels": np.arange(1000) % 10},
    )
    write_h5("embeddings.h5", {"embeddings": numbers(8, 4, 6, 5)})
    Path("notes.txt").write_text("one\ntwo\n")
    lines = (
        json.dumps({"words": ["the", "cat", "sat"][: n % 3 + 1], "label": n % 5}) for n in range(50)
    )
    Path("corpus/a.jsonl.bz2").write_bytes(bz2.compress("\n".join(lines).encode()))
    for number in range(20):
        torch.save(torch.ones(2), f"tensors/{number}.pt")
    vision_files.photo(9, 9).save(buffer := io.BytesIO(), "JPEG")
    write_images(buffer.getvalue())
    write_downloads(buffer.getvalue())
    write_media()
    write_tables()
    write_corpus()
    write_tar("shards/0.tar", [("a.jpg", buffer.getvalue()), ("a.cls", b"7")])
    with h5py.File("demos.h5", "w") as file:
        for number, length in enumerate([20, 3, 31, 17, 25]):
            demo = file.create_group(f"data/demo_{number}")
            demo.create_dataset(
                "obs/image",
                data=numbers(length, 6, 6, 3, seed=number),
                chunks=(3, 6, 6, 3),
                compression="lzf",
            )
            demo["actions"], demo.attrs["task"] = numbers(length, 7, seed=number), "lift"
    np.save("heights.npy", numbers(12, 16))
    for year in (2000, 2001):
        write_h5(f"weather/{year}.h5", {"fields": numbers(6, 3, 12, 16, seed=year)})
    for number in range(6):
        raw = numbers(9 + number, 14, 20 - number, seed=number)
        with h5py.File(
            write_h5(f"scans/s{number}.h5", {"raw": raw, "label": raw > 50}, compression="gzip"),
            "a",
        ) as file:
            file.attrs["patient"] = f"p{number // 2}"
    tracks = np.rec.fromarrays(
        [numbers(2000, 50, dtype="f2"), numbers(2000, 50, dtype=">f8", seed=1), numbers(2000, 50)],
        names="pt,eta,phi",
    )
    write_h5(
        "jets.h5",
        {
            "tracks": tracks,
            "jets": np.rec.fromarrays([(np.arange(2000) % 10 == 0) * 1], names="flavour"),
        },
    )
    with open("tokens.bin", "wb") as file:
        file.seek(2 * (TOKENS - 2000))
        file.write(np.arange(2000, dtype="u2").tobytes())
    with h5py.File("train.mat", "w", userblock_size=512) as file:
        file.create_dataset("trainxdata", data=numbers(10, 4, 90, dtype="u1"), compression="gzip")
        file["traindata"] = numbers(5, 90, dtype="u1")


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_each_page_runs(files, page, monkeypatch):
    with Server(Path.cwd()) as server:
        monkeypatch.setenv("S3_ENDPOINT", server.options["endpoint_url"])
        run(page)


def test_the_ways_for_other_formats_give_their_values(files):
    from pydicom.examples import ct

    names = run(ROOT / "docs/downloads.md")
    same(names["slices"][0]["image"], ct.pixel_array[None])
    assert names["records"][:]["image"].shape == (4, 3, 32, 32)
    assert names["table"][0] == {"text": "good", "stars": 5} and names["shards"][0]["cls"] == 7


def test_the_detector_learns():
    assert runpy.run_path(ROOT / "examples/detection.py")["main"]([]) > 0.7


def test_each_public_name_can_be_imported():
    assert all(callable(getattr(stoker, name)) for name in stoker.__all__)


def test_the_new_format_of_the_architecture_page(tmp_path):
    vision_files.write_mnist(tmp_path)
    paths = stoker.storage.paths.Paths([tmp_path / "MNIST/raw/train-images-idx3-ubyte"])
    source = run(ROOT / "docs/architecture.md")["open_source"](
        paths, stoker.formats.options.Options()
    )
    same(
        stoker.Table(stoker.steps.stored.Stored(source))["data"][:],
        vision_files.pictures(40, 28, 28),
    )


@pytest.fixture
def recipes(files):
    return run(ROOT / "docs/recipes.md")


def shuffled_rows(table, *hidden):
    loader = stoker.DataLoader(table.select([..., *hidden]), 7, True)
    for batch in loader:
        for values in zip(*batch.values(), strict=True):
            yield {
                name: value.numpy() if torch.is_tensor(value) else value
                for name, value in zip(batch, values, strict=True)
            }


def test_the_recipes_for_tables(recipes):
    [(values, categories, churned)] = recipes["tabular"]
    frame = recipes["customers"].iloc[values[:, 0].int()]
    same(values.numpy(), frame[["age", "income"]].to_numpy("f4"))
    assert categories[:, 0].tolist() == [[1, 0, 2, 3, 2][row % 5] for row in frame.index]
    assert (len(churned), churned.sum()) == (40, 8)
    windows = recipes["forecasts"][:]
    days = np.concatenate([windows["past"][:, :, 0], windows["future"]], 1)
    assert days.shape == (26, 35) and (np.diff(days) == 2).all() and days.max() < 120
    [(counts, _)] = recipes["single_cells"]
    assert counts.shape == (18, 400) and recipes["kinds"] == ["B", "T0", "T1", "T2", "T3"]
    assert not set(recipes["train_cells"]["donor"]) & set(recipes["val_cells"]["donor"])


def test_episodes(recipes):
    parts = recipes["train_windows"], recipes["val_windows"]
    assert sum(map(len, parts)) == 96 and not set(parts[0]["_segment"]) & set(parts[1]["_segment"])
    with h5py.File("demos.h5") as file:
        for row in shuffled_rows(parts[0], "_segment", "_row"):
            demo, step = file[row["_segment"]], int(row["_row"])
            same(row["image"], demo["obs/image"][:][[max(step - 1, 0), step]])
            same(row["actions"][row["actions_mask"]], demo["actions"][step : step + 16])


def test_weather(recipes):
    assert len(recipes["weather"]) == 10
    for row in shuffled_rows(recipes["weather"], "_file", "_row"):
        (lat, lon), time = row["_origin"], int(row["_row"])
        with h5py.File(row["_file"]) as file:
            expected = file["fields"][time : time + 2, [0, 2], lat : lat + 8, lon : lon + 8]
        same(np.stack([row["input"], row["target"]]), expected)
        same(row["heights"], np.load("heights.npy")[lat : lat + 8, lon : lon + 8])


def test_volumes(recipes):
    assert not set(recipes["train"]["patient"]) & set(recipes["val"]["patient"])
    covered = {}
    for table in (recipes["patches"], recipes["grid"]):
        for row in shuffled_rows(table, "_origin", "_file"):
            box = tuple(slice(at, at + 8) for at in row["_origin"])
            with h5py.File(row["_file"]) as file:
                same([row["raw"], row["label"]], [file["raw"][box], file["label"][box]])
                if table is recipes["grid"]:
                    covered.setdefault(row["_file"], np.zeros(file["raw"].shape))[box] = 1
    assert len(covered) == 2 and all(mask.all() for mask in covered.values())


def test_foreground_patches(recipes):
    hits = 0
    for row in shuffled_rows(recipes["lesions"], "_origin", "_stem"):
        box = tuple(slice(at, at + 8) for at in row["_origin"])
        for name, folder in (("image", "imagesTr"), ("mask", "labelsTr")):
            same(
                row[name], np.pad(media.read_volume(f"{folder}/{row['_stem']}.nii.gz"), (0, 8))[box]
            )
        hits += row["mask"].any()
    assert 14 <= hits < 32 and next(iter(recipes["segmentation"]))["affine"].shape == (4, 4, 4)


def test_the_recipes_for_sound(files):
    import librosa

    names = run(ROOT / "docs/audio.md")
    [batch] = names["whisper"]
    for features, name in zip(batch["features"], batch["text"], strict=True):
        sound = librosa.load(f"sounds/{name}", sr=16_000)[0]
        expected = names["extractor"](sound, sampling_rate=16_000).input_features[0]
        same(features, torch.tensor(expected), 1e-2)
    [batch] = names["wav2vec"]
    assert sorted(batch["mask"].sum(1).tolist()) == [8000, 16_000, 24_000]
    assert names["waveforms"].shape == (3, 16_000)


def test_the_recipes_for_video(files):
    names = run(ROOT / "docs/video.md")
    assert names["clips"].shape == (2, 8, 3, 112, 112)
    for row in shuffled_rows(names["episodes"]):
        episode, step = row["state"]
        frames = media.read_video(f"robot/videos/{episode}.mp4")
        same(row["camera"], frames[[max(step - 1, 0), step]])
        assert row["action"][row["action_mask"], 1].tolist() == list(range(step, len(frames)))
    assert next(iter(names["policy"]))["camera"].shape == (8, 2, 3, 112, 112)


def test_slices(recipes):
    assert len(recipes["slices"]) == 69
    for row in shuffled_rows(recipes["slices"]):
        with h5py.File(f"scans/{row['file']}.h5") as file:
            same(row["raw"], file["raw"][int(row["slice"])])


def test_particles(recipes):
    assert 0.45 < np.mean(ids(recipes["balanced"], "flavour")) < 0.55
    with h5py.File("jets.h5") as file:
        expected = np.stack([file["tracks"][name][[9, 3], :40] for name in ("pt", "eta")], 1)
    same(recipes["balanced"].dataset[[9, 3]]["x"], expected.astype("f4"))


def test_tokens(recipes):
    assert len(recipes["tokens"]) == TOKENS - 1024
    same(recipes["tokens"][-1]["data"], np.arange(975, 2000, dtype="u2"))
    assert [batch["data"].shape for batch in recipes["pretraining"]] == [(32, 1025)] * 10


def test_genomes(recipes):
    with h5py.File("train.mat") as file:
        for row in shuffled_rows(recipes["genomes"], "_row"):
            same(
                [row["sequence"], row["marks"]],
                [file[name][..., int(row["_row"])] for name in ("trainxdata", "traindata")],
            )


@pytest.mark.parametrize(
    ("name", "words"),
    [("demo", "later epochs"), ("tensors", "2,000 rows"), ("sentences", "3000 records")],
)
def test_examples(capsys, name, words):
    runpy.run_path(ROOT / f"examples/{name}.py", run_name="__main__")
    assert words in capsys.readouterr().out


@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_the_tutorial(tmp_path, monkeypatch, capsys, name):
    vision_files.trust_any_checksum(monkeypatch)
    vision_files.write_mnist(tmp_path), vision_files.write_cifar(tmp_path)
    runpy.run_path(ROOT / "examples/cifar10.py")["main"](
        ["--dataset", name, "--root", str(tmp_path), "--batch-size", "8"]
    )
    assert "test accuracy" in (text := capsys.readouterr().out) and "epoch 29" not in text


def test_the_tokenizer_example(tmp_path):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "_": 1, "a": 2, "b": 3}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_").save_pretrained(
        tmp_path / "model"
    )
    (tmp_path / "a.jsonl").write_text('{"text": "a b c"}\n{"text": "b"}\n')
    batch = runpy.run_path(ROOT / "examples/tokenizer.py")["main"](
        tmp_path / "a.jsonl", tmp_path / "model"
    )
    assert (
        sorted(batch["input_ids"].tolist()) == [[2, 3, 0], [3, 1, 1]]
        and batch["attention_mask"].sum() == 4
    )


def test_the_new_step_and_operation_of_the_architecture_page():
    names = run(ROOT / "docs/architecture.md")
    images = numbers(40, 3, 4, 5)
    table = stoker.open({"x": images})
    same(table._then(names["Negate"](table._inner(), "x"))["x"][:], -images)
    squares = np.arange(32 * 9, dtype="u1").reshape(32, 1, 3, 3)
    canvas, keys = Canvas(Pixels(squares, Form("pil", squares.dtype, 1))), np.arange(32, dtype="u8")
    names["RandomQuarterTurns"].of(None).run(canvas, Draws.from_keys(keys))
    turns = Draws.from_keys(keys).below(4)
    turned = [np.rot90(image, count, (1, 2)) for image, count in zip(squares, turns, strict=True)]
    assert len(set(turns)) == 4
    same(canvas.render().values, np.stack(turned))


def test_the_recipes_for_images(files):
    names = run(ROOT / "docs" / "images.md")

    def batch(name):
        return next(iter(stoker.DataLoader(names[name], 3)))

    assert batch("val")["label"].tolist() == [1]
    assert batch("listed")["path"].shape == batch("hub")["image"].shape == (2, 3, 224, 224)
    assert batch("segmentation")["mask"].unique().tolist() == [0, 1, 2, 3, 4, 255]
    boxes = batch("detection")["boxes"]
    assert [len(each) for each in boxes] == [1, 0, 2] and boxes[2][0].round().tolist() == [
        0,
        0,
        64,
        64,
    ]
    assert batch("clips")["camera"].shape == (3, 3, 3, 224, 224)
