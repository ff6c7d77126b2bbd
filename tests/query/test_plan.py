"""A plan that is begun in the main process and finished in a worker, which has no data."""

import numpy as np
import pytest
import torch
from PIL import Image

import stoker

transforms = pytest.importorskip("torchvision.transforms")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    pixels = np.random.default_rng(0).integers(0, 256, (8, 20, 20, 3), np.uint8)
    for number, each in enumerate(pixels):
        Image.fromarray(each).save(folder / f"{number}.png")
    return np.array([str(folder / f"{number}.png") for number in range(len(pixels))], object)


def photos(paths):
    numbers = np.arange(len(paths))
    sounds = [np.arange(5 + number) for number in numbers]
    columns = {"image": paths, "a": numbers, "b": -numbers, "sound": sounds}
    return stoker.open(columns, ragged="sound").decode("image")


def resized(paths):
    return photos(paths).transform("image", transforms.Resize(12))


CHAINS = {
    "crop of images": lambda paths: photos(paths).crop("image", (8, 8)).pad("sound"),
    "crop beside images": lambda paths: photos(paths).crop("sound", 3),
    "stack beside images": lambda paths: photos(paths).stack("x", ["a", "b"]).pad("sound"),
    "crop of a transform": lambda paths: resized(paths).crop("image", (8, 8)).pad("sound"),
    "stack beside a transform": lambda paths: resized(paths).stack("x", ["a", "b"]).pad("sound"),
}


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("chain", CHAINS)
def test_steps_that_read_directly_give_workers_the_same_batches(paths, chain, optimize):
    table = CHAINS[chain](paths).map(dict)
    found, expected = (
        list(stoker.DataLoader(table, 4, seed=0, num_workers=workers, optimize=optimize))
        for workers in (1, 0)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
