"""A folder with a few files of each kind that a reader takes."""

import json

import cv2
import h5py
import nibabel
import numpy as np
import pydicom
import pytest
import soundfile
import tokenizers
import torch
from PIL import Image
from scipy.io import wavfile

from stoker.datasets.keeping import worth
from stoker.datasets.keeping.steps import Step
from tests.datasets.keeping.comparing import ROWS, rest


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("keeping"), np.random.default_rng(0)
    for n in range(ROWS):
        pixels = rng.integers(256, size=(96 + n, 120, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(root / f"{n}.jpg", quality=98)
        (root / f"{n}.cut.jpg").write_bytes((root / f"{n}.jpg").read_bytes()[:9000])
        Image.fromarray(pixels).save(root / f"{n}.webp")
        Image.fromarray(pixels[..., 0]).save(root / f"{n}.tif")
        Image.fromarray(pixels[..., 0]).save(root / f"{n}.turned.tif", tiffinfo={274: 6})
        xmp = b'<x tiff:Orientation="6"/>'
        Image.fromarray(pixels).save(root / f"{n}.xmp.tif", tiffinfo={700: xmp})
        cv2.imwrite(str(root / f"{n}.png"), pixels[..., 0])
        mask = Image.fromarray(pixels[..., 1] // 32)
        mask.putpalette(rng.integers(256, size=24).tolist())
        mask.save(root / f"{n}.mask.png")
        numbers = rng.random((80, 64), np.float32)
        np.save(root / f"{n}.npy", numbers)
        with open(root / f"{n}.two", "wb") as file:
            np.save(file, numbers), np.save(file, numbers + 1)
        np.savez_compressed(root / f"{n}.npz", x=numbers, y=np.asfortranarray(numbers * 2))
        large = rng.random((300, 256), np.float32)
        np.savez(root / f"{n}.large.npz", c=large, f=np.asfortranarray(large))
        np.savetxt(root / f"{n}.txt", numbers[:, :16])
        torch.save({"x": torch.from_numpy(numbers), "label": n}, root / f"{n}.pt")
        torch.save((x := torch.from_numpy(numbers), {"first": x[0]}), root / f"{n}.pair.pt")
        (root / f"{n}.json").write_text(json.dumps({"boxes": numbers[:4, :4].tolist()}))
        with h5py.File(root / f"{n}.h5", "w") as file:
            file.create_dataset("scan/x", data=np.stack([numbers] * 3), compression="gzip")
            file["linked"] = h5py.ExternalLink(str(root / "other.h5"), "x")
        nibabel.save(nibabel.Nifti1Image(pixels.astype("i2"), np.eye(4)), root / f"{n}.nii.gz")
        sound = rng.integers(-9000, 9000, 12_000, np.int16)
        soundfile.write(root / f"{n}.flac", sound, 16_000)
        wavfile.write(root / f"{n}.wav", 16_000, sound)
        write_dicom(root / f"{n}.dcm", pixels[..., 0])
    with h5py.File(root / "other.h5", "w") as file:
        file["x"] = numbers
    words = ["[PAD]", "[UNK]", "a", "cat", "sat", "on", "row", *map(str, range(ROWS))]
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(root / "tokenizer.json"))
    rest()
    return root


def write_dicom(path, pixels):
    scan = pydicom.Dataset()
    scan.file_meta = pydicom.dataset.FileMetaDataset()
    scan.SOPClassUID, scan.SOPInstanceUID = pydicom.uid.CTImageStorage, "1.2.3"
    scan.set_pixel_data(np.ascontiguousarray(pixels), "MONOCHROME2", 8)
    scan.save_as(path, enforce_file_format=True)


@pytest.fixture
def real_calls(monkeypatch):
    """The names of the known calls that have been made for real in this process."""

    def run(step, content_of):
        names.append(step.known.name)
        return original(step, content_of)

    names, original = [], Step.run
    monkeypatch.setattr(Step, "run", run)
    return names


@pytest.fixture(autouse=True)
def plain_files_are_kept(monkeypatch):
    """Otherwise the many classes here that read `.npy` files would test nothing."""
    monkeypatch.setattr(worth, "_PLAIN_SUFFIXES", ())
