"""`format="coco"`, against pycocotools and torchvision."""

import json

import pytest
import torch
from pycocotools.coco import COCO
from torchvision import datasets
from torchvision.transforms import v2

import stoker
from stoker.formats import coco as module
from tests.archives import write_coco
from tests.support import check_loading, same


def opened(path, **options):
    return stoker.open(path, format="coco", root=path.parent / "images", **options)


def edited(folder, edit):
    document = json.loads((path := write_coco(folder)).read_text())
    edit(document)
    path.write_text(json.dumps(document), "utf-8-sig")
    return path


@pytest.mark.parametrize("saves", [False, True])
def test_rows_are_those_of_pycocotools_and_torchvision(tmp_path, monkeypatch, saves):
    oracle = COCO(path := write_coco(tmp_path))
    if saves:
        monkeypatch.setattr(module, "_WORTH_SAVING", 0)
        opened(path)
    theirs = datasets.CocoDetection(tmp_path / "images", path, v2.PILToTensor())
    theirs = datasets.wrap_dataset_for_transforms_v2(theirs)
    theirs._dataset.transform = None
    table = opened(path, ragged=["image"])
    assert list(table.fields) == ["image", "image_id", "boxes", "labels", "iscrowd", "area"]
    [batch] = stoker.DataLoader(table, 12)
    assert batch["image_id"].tolist() == sorted(oracle.imgs)
    for row, (image, target) in enumerate(theirs):
        objects = oracle.imgToAnns[target["image_id"]]
        same(batch["image"][row], v2.PILToTensor()(image))
        same(batch["boxes"][row], target["boxes"].data if objects else torch.zeros(0, 4))
        for name, key in [("labels", "category_id"), ("iscrowd", "iscrowd"), ("area", "area")]:
            assert batch[name][row].tolist() == [each[key] for each in objects]
        assert batch["labels"][row].dtype == torch.int64
    assert all(table.fields["labels"].names[n] == c["name"] for n, c in oracle.cats.items())
    check_loading(table, lambda batch: batch["image_id"].tolist())


def test_a_folder_with_its_annotations_beside_the_images(tmp_path):
    expected = opened(path := write_coco(tmp_path))[5]
    with pytest.raises(stoker.DataError, match="not found.*root="):
        stoker.open(path, format="coco")
    with pytest.raises(stoker.DataError, match="format='coco'"):
        stoker.open(path)
    assert len(stoker.open(path, ["boxes"], format="coco")) == 12
    path.rename(tmp_path / "images/_annotations.coco.json")
    same(stoker.open(tmp_path / "images", format="coco")[5], expected)


def test_what_other_tools_leave_out_or_spell_otherwise(tmp_path):
    def edit(document):
        for each in document["images"]:
            each |= {"id": f"é{each['id']:03}", "file_name": f".\\{each['file_name']}"}
        for each in document["annotations"]:
            del each["iscrowd"], each["area"], each["id"]
            each |= {
                "image_id": f"é{each['image_id']:03}",
                "category_id": float(each["category_id"]),
            }
        del document["categories"]

    row, expected = opened(edited(tmp_path, edit))[1], opened(write_coco(tmp_path / "b"))[1]
    same(
        [row[n] for n in ("image", "boxes", "labels")],
        [expected[n] for n in ("image", "boxes", "labels")],
    )
    sides = row["boxes"][:, 2:] - row["boxes"][:, :2]
    assert row["image_id"] == "é007" and not row["iscrowd"].any()
    assert row["area"] == pytest.approx(sides.prod(axis=1), rel=1e-5)
    table = opened(edited(tmp_path, lambda document: document.pop("annotations")))
    assert {row["boxes"].shape for row in table} == {(0, 4)}


def test_tables_are_joined_by_the_names_of_their_categories(tmp_path):
    def swap(document):
        for each in document["categories"]:
            each["id"] = 8 - each["id"]
        for each in document["annotations"]:
            each["category_id"] = 8 - each["category_id"]

    def name_by_numbers(document):
        for number, each in enumerate(document["categories"]):
            each["name"] = str(number)

    def both(document):
        swap(document), name_by_numbers(document)

    paths = edited(tmp_path / "a", name_by_numbers), edited(tmp_path / "b", both)
    labels = stoker.concat([opened(path) for path in paths])["labels"][:]
    same(labels[12:], labels[:12])
    with pytest.raises(stoker.DataError, match="one file.*concat"):
        stoker.open(list(paths), format="coco")


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda d: d["annotations"][0].pop("bbox"), "lacks the key 'bbox'"),
        (lambda d: d["annotations"][0].update(bbox=[1, 2, 3]), r"the bbox \[1, 2, 3\]"),
        (lambda d: d["annotations"][0].update(category_id=1.5), "no whole number"),
        (lambda d: d["annotations"][0].update(image_id="7"), "id 7 is a number.*text"),
        (lambda d: d["images"].append(d["images"][0]), "several images have the id"),
        (lambda d: d.pop("images"), "lacks the key 'images'"),
    ],
)
def test_bad_annotations(tmp_path, edit, words):
    with pytest.raises(stoker.DataError, match=f"instances.json.*{words}"):
        opened(edited(tmp_path, edit))


def test_a_missing_image_costs_its_row(tmp_path):
    table = opened(write_coco(tmp_path), ragged=["image"])
    (tmp_path / "images/2.jpg").unlink()
    with pytest.raises(stoker.DataError, match="2.jpg, row 2.*listed in"):
        table[:]
    [batch] = stoker.DataLoader(table, 12, on_error="replace")
    assert len(batch["image"]) == 12 and 14 not in batch["image_id"]
