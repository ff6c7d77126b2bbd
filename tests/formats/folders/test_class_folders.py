"""One class has one code, however its folders are opened."""

import pytest
from torchvision import datasets

import stoker
from tests.vision_files import encoded, pictures

PICTURE = encoded(pictures(4, 4, 3))


def write(root, folders):
    for folder in folders.split():
        (root / folder).mkdir(parents=True, exist_ok=True)
        (root / folder / "0.png").write_bytes(PICTURE)
    return root


def codes(source, **options):
    return stoker.open(source, **options)["label"][:].tolist()


def classes(source, **options):
    table = stoker.open(source, **options) if not isinstance(source, stoker.Table) else source
    return " ".join(table.fields["label"].names[code] for code in table["label"][:])


WAYS = {
    "folder": lambda folder: folder,
    "glob": lambda folder: folder / "*" / "*.png",
    "deep glob": lambda folder: folder / "**" / "*.png",
    "class folders": lambda folder: sorted(folder.iterdir()),
    "files": lambda folder: sorted(folder.glob("*/*.png")),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "names",
    [
        "train val test",
        "Training Validation Testing",
        "train2017 val2017 test2017",
        "train/images valid/images test/images",
        "seg_train/seg_train seg_val/seg_val seg_test/seg_test",
    ],
)
def test_splits_share_the_codes_of_the_training_folder(tmp_path, names, way):
    train, val, test = (tmp_path / name for name in names.split())
    write(train, "cat dog eel"), write(val, "bee cat eel"), write(test, "ant bee dog")
    assert codes(WAYS[way](train)) == datasets.ImageFolder(train).targets
    assert codes(WAYS[way](val)) == [4, 0, 2] and codes(WAYS[way](test)) == [3, 4, 1]
    assert classes(WAYS[way](val)) == "bee cat eel"
    assert stoker.open(train).fields["label"].names == ["cat", "dog", "eel"]


def test_splits_with_one_class_or_no_training_folder(tmp_path):
    write(tmp_path, "a/train/cat a/train/dog a/val/dog b/val/cat b/val/eel b/test/dog b/test/eel")
    assert codes(tmp_path / "a/val") == codes(tmp_path / "a/val/*/*") == [1]
    assert codes(tmp_path / "b/val") == [0, 2] and codes(tmp_path / "b/test") == [1, 2]


def test_only_counterparts_count(tmp_path):
    write(tmp_path, "train1/ant train1/cat val1/cat train2/cat train2/dog val2/dog old_val/dog")
    assert [codes(tmp_path / name) for name in ("val1", "val2", "old_val")] == [[1], [1], [0]]


def test_splits_in_a_bucket(server):
    write(server.folder, "train/cat train/dog train/eel val/cat val/eel")
    options = {"storage_options": server.options}
    for source in ("val", "val/", "val/*/*.png"):
        assert codes(f"{server.url}/{source}", **options) == [0, 2]
    assert codes([f"{server.url}/val/{n}/0.png" for n in ("cat", "eel")], **options) == [0, 2]
    assert codes([f"{server.url}/val", f"{server.url}/train"], **options) == [0, 2, 0, 1, 2]
    server.fault = lambda request: None if "val" in request.path else 403
    assert classes(f"{server.url}/val", **options) == "cat eel"
    server.fault = lambda request: None if "val" in request.path else 400
    with pytest.raises(stoker.DataError, match="failed"):
        stoker.open(f"{server.url}/val", **options)


@pytest.mark.parametrize(
    ("folders", "listed", "expected"),
    [
        ("n/cat n/dog s/cat s/eel", "n s", "cat dog cat eel"),
        ("n/cat n/dog s/cat s/eel", "n/*/*.png s/*/*.png", "cat dog cat eel"),
        ("n/cat/x n/dog/y far/s/cat/z", "n far/s", "cat dog cat"),
        ("n/train/cat n/train/dog s/train/dog", "n/train s/train", "cat dog dog"),
        ("train/cat val/dog", "train val", "cat dog"),
        ("train/cat val/dog", "train/cat/0.png val/dog/0.png", "cat dog"),
        ("cat dog eel", "cat eel", "cat eel"),
        ("cat cat/more dog dog/extra", "cat dog", "cat cat dog dog"),
        ("cat/images dog/images", "cat dog", "cat dog"),
        ("cat/clip1 cat/clip2 dog/clip3", ".", "cat cat dog"),
        ("cat/clip1 cat/clip2 dog/clip3", "*/*/*.png", "cat cat dog"),
        ("car plane train", ".", "car plane train"),
        ("bullet_train steam_train", ".", "bullet_train steam_train"),
        ("train/cat train/dog", ".", "cat dog"),
    ],
)
def test_labels_are_classes_and_not_sites(tmp_path, folders, listed, expected):
    sources = [write(tmp_path, folders) / each for each in listed.split()]
    assert classes(sources if len(sources) > 1 else sources[0]) == expected


@pytest.mark.parametrize(
    ("folders", "listed", "expected"),
    [
        ("n/cat n/dog s/cat s/eel", ".", "cat dog cat eel"),
        ("n/cat n/dog s/cat s/eel", "*/*/*.png", "cat dog cat eel"),
        ("n/x/cat n/x/dog s/x/cat", "*/x/*/*.png", "cat dog cat"),
        ("n/cat n/dog s/cat", "n/cat/0.png n/dog/0.png s/cat/0.png", "cat dog cat"),
        ("n/cat s/dog", "n/cat s/dog", "cat dog"),
        ("n/cat n/dog s/eel", "n s", "cat dog eel"),
        ("cat/1 cat/2 dog/1 dog/2", ".", "cat cat dog dog"),
        ("n/cat n/dog eel", "n eel", "cat dog eel"),
    ],
)
def test_two_levels_that_may_be_the_classes_are_an_error(tmp_path, folders, listed, expected):
    sources = [write(tmp_path, folders) / each for each in listed.split()]
    source = sources if len(sources) > 1 else sources[0]
    with pytest.raises(stoker.DataError, match="outer folders.*classes=.*fields='image'"):
        stoker.open(source)
    assert classes(source, classes=set(expected.split())) == expected
    assert len(stoker.open(source, fields="image")) == len(expected.split())


def test_concat_and_mix_join_classes_by_name(tmp_path):
    write(tmp_path, "n/cat n/dog s/dog s/eel")
    tables = [stoker.open(tmp_path / name) for name in "ns"]
    assert classes(stoker.concat(tables)) == "cat dog dog eel"
    assert set(classes(stoker.mix(tables, [1, 1])).split()) == {"cat", "dog", "eel"}


def test_classes_that_are_given(tmp_path):
    write(tmp_path, "cat dog")
    assert codes(tmp_path / "dog", classes=["cat", "dog"]) == [1]
    table = stoker.open(tmp_path, classes={"dog": 0, "cat": 1}).select({"y": "label"})
    assert table["y"][:].tolist() == [1, 0] and table.fields["y"].names == ["dog", "cat"]
    assert table.subset([0]).fields["y"].names == ["dog", "cat"]
    with pytest.raises(stoker.DataError, match=r"cat.0\.png.*no folder of classes"):
        stoker.open(tmp_path, classes=["dog"])


def test_an_image_beside_class_folders_leaves_no_labels(tmp_path, caplog):
    table = stoker.open(write(tmp_path, "cat dog ."))
    assert "lies beside" in caplog.text and list(table.fields) == ["image"] and len(table) == 3
    assert codes(tmp_path / "*" / "*") == [0, 1]


def test_files_that_miss_a_class_keep_the_codes_of_their_folder(tmp_path):
    write(tmp_path, "cat dog eel")
    (tmp_path / "annotations").mkdir()
    assert codes([tmp_path / "cat/0.png", tmp_path / "eel/0.png"]) == [0, 2]
    assert codes(tmp_path / "[de]*/*.png") == [1, 2]
    assert codes([tmp_path / "cat", tmp_path / "eel"]) == [0, 1]
