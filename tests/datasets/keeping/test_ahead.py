"""Chains are run ahead under a loop that has a step, and a wrong guess is only a miss."""

import os
import threading
import time
from contextlib import nullcontext
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image
from torchvision.io import read_image

import stoker
from stoker.datasets.keeping import ahead, rows
from stoker.datasets.keeping.ahead import ReadAhead
from stoker.datasets.keeping.steps import Step
from tests.datasets.keeping import corpus
from tests.datasets.keeping.comparing import ROWS, fingerprint, from_cell, rest
from tests.support import pretend_a_step, stoker_threads

BODIES = {
    "photos": [
        "image = Image.open(f'{self.root}/{i}.jpg').convert('RGB')",
        "mask = Image.open(f'{self.root}/{i}.mask.png')",
        "box = random.randrange(9), 0, 80, 80",
        "return np.array(image.resize((90, 90)).crop(box)), np.array(mask.crop(box))",
    ],
    "sounds": [
        "wave, rate = soundfile.read(f'{self.root}/{i}.flac')",
        "wave[0] = random.random()",
        "return wave, rate",
    ],
    "archives": [
        "scan = np.load(f'{self.root}/{i}.npz')['x']",
        "return np.clip(scan, scan.mean(), None)[:9]",
    ],
    "wrong guesses": [
        "path = f'{self.root}/{i}.npy'",
        "if random.random() < 0.5: self.root = self.root; return np.load(f'{self.root}/0.npy') + 1",
        "return np.load(path)[:, ::-1] * 2",
    ],
}


@pytest.fixture
def taken(monkeypatch):
    """The paths whose reads were taken from the pool. Even small files are read ahead."""

    def take(ahead, path):
        ready = original(ahead, path)
        paths.extend([path] * (ready is not None))
        return ready

    paths, original = [], ReadAhead.take
    monkeypatch.setattr(ReadAhead, "take", take)
    monkeypatch.setattr(rows, "_LEAST_BYTES_PER_STEP", 0)
    return paths


@pytest.fixture
def files(root, tmp_path):
    """The same files under more names."""
    for path in root.iterdir():
        number, _, suffix = path.name.partition(".")
        for copy in range(6) if number.isdigit() else ():
            (tmp_path / f"{int(number) + ROWS * copy}.{suffix}").write_bytes(path.read_bytes())
    rest()
    return tmp_path


def dataset_of(body, files):
    kind = from_cell(body, vars(corpus) | {"read_image": read_image})
    kind.__len__ = lambda _: 6 * ROWS
    return kind(files)


def three_epochs(kind, dataset, step=int):
    corpus.random.seed(0), corpus.torch.manual_seed(0)
    loader = kind(dataset, 4, shuffle=True, collate_fn=list)
    return [(fingerprint(batch), step()) for _ in range(3) for batch in loader]


@pytest.mark.parametrize("memory", ["3MB", "1GB"])
@pytest.mark.parametrize("name", BODIES)
def test_the_batches_are_pytorchs(files, taken, monkeypatch, name, memory):
    pretend_a_step(monkeypatch)
    stoker.configure(memory=memory)
    dataset = dataset_of(BODIES[name], files)
    expected = three_epochs(corpus.data.DataLoader, dataset)
    assert three_epochs(stoker.DataLoader, dataset) == expected
    assert len(taken) > ROWS


def test_a_file_that_changes_after_it_was_read_ahead_is_read_again(files, taken, monkeypatch):
    pretend_a_step(monkeypatch)
    dataset = dataset_of(["return cv2.imread(f'{self.root}/{i}.png')"], files)
    for number, batch in enumerate(stoker.DataLoader(dataset)):
        assert number < 20 or batch.unique().tolist() == [number]
        if number >= 19:
            cv2.imwrite(str(files / f"{number + 1}.png"), np.full((99, 99), number + 1, np.uint8))
            rest()
    assert len(taken) > 20


@pytest.mark.parametrize(
    "read",
    [
        "np.array(Image.open(f'{self.root}/{i}.tif'))",
        "read_image(f'{self.root}/{i}.jpg')",
        "nibabel.load(f'{self.root}/{i}.nii.gz').get_fdata()",
    ],
)
def test_readers_that_may_map_files_or_filter_warnings_wait(files, taken, monkeypatch, read):
    pretend_a_step(monkeypatch)
    three_epochs(stoker.DataLoader, dataset_of([f"return {read}"], files))
    assert not taken


@pytest.mark.skipif(os.name == "nt", reason="making a link needs a privilege")
def test_a_link_that_is_moved_during_a_read_ahead_leaves_no_mark(files, taken, monkeypatch):
    def point(folder):
        (files / "new").symlink_to(files / folder)
        os.replace(files / "new", files / "link")

    def run(step, content_of):
        point("other")
        try:
            return real_run(step, content_of)
        finally:
            point(".")

    def submit(work):
        """The pool's work is done at once, so that the loop's own reads see the link unmoved."""
        with monkeypatch.context() as patches:
            patches.setattr(Step, "run", run)
            work()

    (files / "other").mkdir()
    for n in range(6 * ROWS):
        cv2.imwrite(str(files / "other" / f"{n}.png"), np.zeros((99, 99), np.uint8))
    point(".")
    real_run, pool = Step.run, SimpleNamespace(size=1, submit=submit)
    dataset = dataset_of(["return cv2.imread(f'{self.root}/link/{i}.png')"], files)
    expected = three_epochs(corpus.data.DataLoader, dataset)
    pretend_a_step(monkeypatch)
    monkeypatch.setattr(ahead, "current_pool", lambda: nullcontext(pool))
    assert three_epochs(stoker.DataLoader, dataset) == expected
    assert taken


def test_a_missing_file_raises_in_its_own_batch(files, taken, monkeypatch):
    pretend_a_step(monkeypatch)
    os.remove(files / "30.jpg")
    Image.new("RGB", (9, 9)).save(files / "31.jpg")
    batches = iter(stoker.DataLoader(dataset_of(BODIES["photos"], files)))
    for _ in range(30):
        next(batches)
    with pytest.raises(FileNotFoundError):
        next(batches)
    assert len(list(batches)) == 17 and taken


def test_only_a_loop_with_a_step_is_read_ahead(files, taken, monkeypatch):
    def clock():
        return now[0]

    def load(path):
        now[0] += threading.current_thread() is threading.main_thread()
        return path

    now, dataset = [1.0], dataset_of(["self.log[0](i)", *BODIES["sounds"]], files)
    dataset.log = [load]
    monkeypatch.setattr(time, "perf_counter", clock)
    stoker.configure(memory="3MB")
    list(stoker.DataLoader(dataset, 4))
    assert not taken
    for _ in stoker.DataLoader(dataset, 4):
        now[0] += 4
    assert taken and not stoker_threads()
