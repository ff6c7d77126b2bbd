"""Users' own Dataset classes give PyTorch's batches bit for bit. The classes are in corpus.py."""

import gc
import linecache
import random
import traceback
import warnings
import weakref

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data
from torchvision import transforms as v1
from torchvision.transforms import v2

import stoker
from stoker.datasets.lifting import array_rules, fetcher, hooks
from tests import corpus
from tests.support import same

WORKERS = pytest.mark.parametrize("workers", [0, 2])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    corpus.write_files(path := tmp_path_factory.mktemp("corpus"))
    return path


@pytest.fixture(autouse=True)
def _lifting_is_tried_on_every_batch(monkeypatch):
    monkeypatch.setattr(fetcher, "_PATIENCE", 10**6)


def outcomes(loader):
    """Each batch or its error. PyTorch's iterator goes on after one."""
    batches = iter(loader)
    for _ in range(len(loader)):
        try:
            yield next(batches)
        except Exception as error:
            yield type(error).__name__


def history(kind, make, size=4, **options):
    """All that two epochs give, and all that they leave behind."""
    dataset = make()
    loader, found = kind(dataset, size, True, **options), []
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(2):
            found.append(list(outcomes(loader)))
            getattr(dataset, "between_epochs", int)()
    state = {name: getattr(dataset, name, None) for name in ("calls", "log", "x", "t")}
    return [found, state, torch.rand(1), random.random(), np.random.rand()], loader


def check(make, **options):
    ours, loader = history(stoker.DataLoader, make, **options)
    same(ours, history(data.DataLoader, make, **options)[0])
    return loader


def test_the_corpus_is_half_traps():
    assert len(corpus.LIFTED) + len(corpus.TRAPS) >= 60 and len(corpus.TRAPS) >= 30


@WORKERS
@pytest.mark.parametrize("kind", corpus.LIFTED + corpus.TRAPS, ids=lambda kind: kind.__name__)
def test_corpus(root, kind, workers, caplog, capfd):
    loader = check(lambda: kind(root), num_workers=workers)
    printed = capfd.readouterr()
    assert "other values" not in caplog.text + printed.err
    lines = printed.out.split()
    assert workers or lines[: len(lines) // 2] == lines[len(lines) // 2 :]
    assert kind in corpus.TRAPS or "is lifted" in loader.explain(), loader.explain()


def changing(samples):
    """A collate_fn that writes to its samples."""
    for sample in samples:
        for part in sample.values() if isinstance(sample, dict) else sample:
            if isinstance(part, torch.Tensor | np.ndarray) and part.ndim:
                part *= 2
    return [type(sample) for sample in samples], samples


@pytest.mark.parametrize("kind", corpus.LIFTED, ids=lambda kind: kind.__name__)
def test_a_collate_fn_gets_the_samples_that_it_would(root, kind, caplog):
    check(lambda: kind(root), collate_fn=changing)
    assert "other values" not in caplog.text


def strides(value):
    """Those of each array in a sample or batch. An axis of length 1 may have any."""
    if isinstance(value, dict | list | tuple):
        return [strides(part) for part in (value.values() if isinstance(value, dict) else value)]
    if isinstance(value, np.ndarray | torch.Tensor):
        steps = value.stride() if isinstance(value, torch.Tensor) else value.strides
        return [step for step, size in zip(steps, value.shape, strict=True) if size > 1]
    return None


@pytest.mark.parametrize("kind", corpus.LIFTED, ids=lambda kind: kind.__name__)
def test_samples_lie_in_memory_as_they_would(root, kind):
    """`randn_like`, sums and `view` in a collate_fn depend on that."""
    loader = check(lambda: kind(root), collate_fn=strides)
    assert "ChannelsLast" not in kind.__name__ or "is lifted" in loader.explain()


@pytest.mark.parametrize("kind", [corpus.ChannelsLast, corpus.NewAxes])
def test_batches_lie_in_memory_as_they_would(root, kind):
    ours, theirs = (next(iter(each.DataLoader(kind(root), 5))) for each in (stoker, data))
    assert strides(ours) == strides(theirs)
    assert kind is not corpus.NewAxes or [x.stride() for x in ours] == [x.stride() for x in theirs]


def test_rows_that_choose_an_array_do_not_share_it(root):
    check(lambda: corpus.ChosenArrays(root), collate_fn=changing)


def stacking(samples):
    return torch.as_tensor([sample[0] for sample in samples] * 20), torch.tensor(
        [s[1] for s in samples]
    )


def test_hooks(root):
    assert "torch.tensor" in check(lambda: corpus.Hdf5(root), collate_fn=stacking).explain()
    assert "torch.load" in check(lambda: corpus.CountedLoads(root)).explain()
    text = check(lambda: corpus.DrawsBetweenTransforms(root)).explain()
    assert "Image.open, transforms" in text and "corpus.py:" in text


class Transformed(corpus.Data):
    def __getitem__(self, i):
        return self.own(corpus.Image.open(self.paths[i]).convert("RGB"))


@pytest.mark.parametrize("tv", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    "make",
    [
        lambda tv: [
            tv.Resize(30),
            tv.RandomCrop(30),
            tv.RandomVerticalFlip(0.3),
            tv.RandomCrop(30),
        ],
        lambda tv: [tv.CenterCrop(24), tv.RandomCrop(22, 2), tv.RandomHorizontalFlip()],
        lambda tv: [tv.Resize(20), tv.RandomCrop(24, 1, pad_if_needed=True, fill=9)],
        lambda tv: [tv.RandomResizedCrop(24, (0.7, 1), (0.3, 1.1), v1.InterpolationMode.BICUBIC)],
        lambda tv: [
            tv.Resize((24, 24)),
            tv.RandomRotation(40, v1.InterpolationMode.BILINEAR),
            tv.ColorJitter(0.4, 0.4, 0.4, 0.2),
        ],
        lambda tv: [
            tv.CenterCrop(24),
            tv.RandomAffine(9, (0.2, 0.1), (0.8, 1.1), (1, 5, 2, 9)),
            tv.RandomAffine(0),
            tv.ColorJitter(),
        ],
        lambda tv: [
            tv.CenterCrop(24),
            tv.RandomApply([tv.ColorJitter(hue=0.1), tv.RandomGrayscale(0.5)], 0.7),
            tv.RandomSolarize(99),
        ],
        lambda tv: [tv.CenterCrop(24), tv.RandAugment(), tv.TrivialAugmentWide(), tv.AutoAugment()],
        lambda tv: [tv.CenterCrop(24), v1.ToTensor(), tv.RandomErasing(0.8), tv.RandomCrop(20)],
    ],
)
def test_transforms_take_torchs_own_draws(root, tv, make, caplog):
    def dataset():
        parts = make(tv)
        has_tensor = any(isinstance(part, v1.ToTensor) for part in parts)
        (found := Transformed(root)).own = tv.Compose(parts + corpus.FLOATS[has_tensor:])
        return found

    assert "is lifted" in check(dataset, size=7).explain() and not caplog.text


def test_a_change_in_mid_epoch_shows_in_the_next_batch(root):
    def batches(kind):
        torch.manual_seed(0)
        dataset = corpus.TwoViews(root)
        for batch in kind(dataset, 3):
            dataset.pixels += 1
            dataset.transform.transforms[0].size = (batch[0].shape[-1] + 1,) * 2
            yield batch

    same(list(batches(stoker.DataLoader)), list(batches(data.DataLoader)))


def test_files_that_are_rewritten_between_epochs(tmp_path):
    corpus.write_files(tmp_path)
    for kind in (corpus.Hdf5EachTime, corpus.Saved, corpus.Photos):
        loaders = [each(kind(tmp_path), 7) for each in (stoker.DataLoader, data.DataLoader)]
        for turn in range(2):
            same(*([torch.manual_seed(0) and None, *loader] for loader in loaders))
            corpus.textured(50, 50, turn).save(tmp_path / "photos" / "c0" / "02.jpg")
            with h5py.File(tmp_path / "a.h5", "r+") as file:
                file["g/z"][turn] += 1
            torch.save(torch.rand(3, 4, 5), tmp_path / "2.pt")


def test_an_error_has_the_users_own_lines(root):
    with pytest.raises(IndexError) as raised:
        list(stoker.DataLoader(corpus.OutOfRange(root), 7))
    assert traceback.extract_tb(raised.tb)[-1].line == "return self.y[i + 1]"


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_persistent_and_spawned_workers(root, context):
    check(
        lambda: corpus.Photos(root),
        num_workers=1,
        persistent_workers=True,
        multiprocessing_context=context,
    )


def test_kept_pixels_outlive_workers(root):
    list(loader := stoker.DataLoader(corpus.Photos(root), 7, num_workers=2))
    assert loader._kept["fetcher"]._readers.pixels.used > corpus.ROWS * 150 * 127 * 3


@pytest.mark.parametrize("kind", [corpus.Photos, corpus.DrawsBetweenTransforms])
def test_kept_pixels_go_with_their_loader(root, kind):
    list(loader := stoker.DataLoader(kind(root), 7))
    pixels = weakref.ref(loader._kept["fetcher"]._readers.pixels)
    assert pixels().used
    del loader
    gc.collect()
    assert pixels() is None


def test_subsets_seeds_and_resuming(root):
    check(lambda: data.Subset(corpus.Photos(root), np.arange(9)[::-1]))
    loaders = [
        stoker.DataLoader(corpus.Photos(root), 3, True, seed=1, optimize=each)
        for each in (True, False, True)
    ]
    next(batches := iter(loaders[0]))
    loaders[2].load_state_dict(loaders[0].state_dict())
    same([rest := list(batches), list(loaders[2])], [list(loaders[1])[1:], rest])
    assert "optimize is off" in loaders[1].explain()


def test_a_rule_that_is_wrong_is_caught_and_retired(root, monkeypatch, caplog):
    monkeypatch.setattr(array_rules, "take", lambda array, rows: array[rows] * 2)
    assert "a check has found" in check(lambda: corpus.Pairs(root)).explain()
    monkeypatch.setattr(hooks.Hooks, "_load", lambda *_: torch.zeros(70))
    check(lambda: corpus.CountedLoads(root))
    assert "Pairs in bulk gave other values" in caplog.text and "for torch.load gave" in caplog.text


def from_cell(body, name, remembered=None):
    """Define a class as a notebook does, whose source is in `linecache` alone."""
    text = "class Cell(Data):\n    def __getitem__(self, i):\n" + "".join(
        f"        {line}\n" for line in body
    )
    lines = (text if remembered is None else text.replace(*remembered)).splitlines(True)
    linecache.cache[name] = len(text), None, lines, name
    exec(
        compile(text, name, "exec"),
        names := {"Data": corpus.Data, "np": np, "torch": torch, "__name__": "cell"},
    )
    return names["Cell"]


def test_source_from_a_notebook_is_used_only_if_it_is_what_runs(root):
    body = ["return self.x[i] + 1"]
    assert "is lifted" in check(lambda: from_cell(body, "<cell 1>")(root)).explain()
    assert (
        "plain path" in check(lambda: from_cell(body, "<cell 2>", ("+ 1", "+ 2"))(root)).explain()
    )


INDICES = st.sampled_from(
    [
        "i",
        "-i",
        "i + 3",
        "i // 2",
        "self.labels[i]",
        "self.y[i]",
        "i:i + 3",
        "i, 1:",
        "i, ...",
        "i, 0",
    ]
)
SOURCES = st.builds(
    "{}[{}]".format,
    st.sampled_from(["self.x", "self.y", "self.t", "self.pixels", "self.frame.values"]),
    INDICES,
)
UNARY = [
    "torch.tensor({})",
    "torch.as_tensor({},dtype=torch.float32)",
    "torch.from_numpy({})",
    "np.array({})",
    "np.asarray({},'i2')",
    "np.float32({})",
    "int({})",
    "float({})",
    "torch.FloatTensor({}*0.5)",
    "{}.float()",
    "{}.long()",
    "{}.half()",
    "{}.astype('u1')",
    "{}.astype(bool)",
    "{}.numpy()",
    "{}.T",
    "{}[0]",
    "{}[-1:]",
    "{}[...,::2]",
    "{}[::-1].copy()",
    "{}[None]",
    "{}.reshape(-1)",
    "{}.flatten()",
    "{}.squeeze()",
    "{}.sum()",
    "{}.mean()",
    "{}.item()",
    "{}.tolist()",
    "{}.copy()",
    "{}.clone()",
    "{}.transpose(0,-1)",
    "({}*300)",
    "({}/7)",
    "(2.5-{})",
    "({}+np.float32(1))",
    "({}*self.x[0])",
    "({}**2)",
    "(-{})",
    "({}>0.5)",
    "np.log({}+1)",
    "len({})",
]
EXPRESSIONS = st.recursive(
    SOURCES | st.just("i"),
    lambda inner: (
        st.builds(str.format, st.sampled_from(UNARY), inner)
        | st.builds(
            str.format, st.sampled_from(UNARY), st.builds(str.format, st.sampled_from(UNARY), inner)
        )
        | st.builds("({} {} {})".format, inner, st.sampled_from("+-*/"), inner)
    ),
    max_leaves=3,
)
STATEMENTS = st.sampled_from(
    [
        "pass",
        "pass",
        "pass",
        "a = a + a",
        "a += 1",
        "b = i; a *= 2",
        "b = 1 if i % 3 else i",
        "b, a = a, b",
        "if i % 4: a = b",
        "self.calls += 1",
    ]
)
RETURNS = st.sampled_from(["a", "a, b", "{'a': a, 'b': [b, i]}", "a, a"])


@given(EXPRESSIONS, SOURCES, STATEMENTS, RETURNS, st.sampled_from([0] * 9 + [2]))
def test_generated_bodies(root, caplog, a, b, statement, returned, workers):
    body = [f"a = {a}", f"b = {b}", statement, f"return {returned}"]
    kind = from_cell(body, f"<generated {hash(tuple(body))}>")
    check(lambda: kind(root), num_workers=workers)
    assert "other values" not in caplog.text
