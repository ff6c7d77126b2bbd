"""Packs folders into archives, and writes COCO's annotations."""

import json
import tarfile
import zipfile

import numpy as np

from tests.vision_files import encoded, put, textured

KINDS = ["stored.zip", "deflated.zip", "plain.tar"]
_METHODS = {"stored": 0, "deflated": 8, "bzip2": 12, "lzma": 14}


def pack(folder, path, prefix=""):
    """Write a folder's content to a tar, or to a zip with the method that its name starts with."""
    entries = [(each, prefix + each.relative_to(folder).as_posix()) for each in folder.rglob("*")]
    if path.suffix == ".tar":
        with tarfile.open(path, "w") as archive:
            for each, name in entries:
                archive.add(each, name, recursive=False)
    else:
        with zipfile.ZipFile(path, "w", _METHODS.get(path.name.split(".")[0], 8)) as archive:
            for each, name in entries:
                archive.write(each, name)
    return path


def write_zip(path, members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def write_classes(folder, names=("cat", "dog"), count=3):
    for number, name in enumerate(names):
        for each in range(count):
            put(folder / name / f"{5 * each}.png", encoded(textured(8, 6, seed=9 * number + each)))
    return folder


def write_coco(folder, count=12, seed=0):
    """Images of many sizes, out of order, every fourth without objects. Returns the JSON's path."""
    rng, images, objects = np.random.default_rng(seed), [], []
    for number in rng.permutation(count).tolist():
        width, height = rng.integers(30, 60, 2).tolist()
        put(folder / "images" / f"{number}.jpg", encoded(textured(width, height, number), "JPEG"))
        image = {"id": 7 * number, "file_name": f"{number}.jpg", "width": width, "height": height}
        images.append(image)
        for _ in range(rng.integers(1, 6) if number % 4 else 0):
            box = [
                *rng.uniform(0, 18, 2).round(2).tolist(),
                *rng.uniform(3, 12, 2).round(2).tolist(),
            ]
            each = {"image_id": 7 * number, "bbox": box, "category_id": int(rng.choice([1, 3, 7]))}
            each |= {"iscrowd": int(rng.random() < 0.3), "area": round(rng.uniform(1, 999), 5)}
            objects.append(each | {"segmentation": [[0, 0, 1, 1, 2, 0]]})
    objects = [objects[n] | {"id": int(n)} for n in rng.permutation(len(objects))]
    categories = [{"id": 1, "name": "cat"}, {"id": 7, "name": "owl"}, {"id": 3, "name": "dog"}]
    document = {"images": images, "annotations": objects, "categories": categories}
    (folder / "instances.json").write_text(json.dumps(document))
    return folder / "instances.json"
