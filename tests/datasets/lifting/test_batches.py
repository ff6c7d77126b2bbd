"""Lifted batches and samples share memory, and lie in it, as the user's own would."""

import copy

import numpy as np
import pytest
import torch
from torch.utils import data

import stoker
from tests.datasets.lifting import corpus
from tests.datasets.lifting.comparing import check, from_cell

pytestmark = pytest.mark.usefixtures("always_lifted")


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


class Tagged(corpus.Data):
    def __init__(self, root):
        super().__init__(root)
        self.tags = {0: [5], 1: [6]}
        self.lists = [[n] for n in range(corpus.ROWS)]


def append_to_all(samples):
    """A collate_fn that changes every list and array in its samples, however deep."""
    for item in samples.values() if isinstance(samples, dict) else samples:
        if isinstance(item, list | tuple | dict):
            append_to_all(item)
        if isinstance(item, list):
            item.append(-1)
        elif isinstance(item, np.ndarray | torch.Tensor):
            item += 1
    return copy.deepcopy(samples)


@pytest.mark.parametrize(
    "body",
    [
        "a = self.tags.get(i, [])",
        "a = self.tags.get(i, ([], 1))",
        "a = self.tags.get(i, np.zeros(2))",
        "a = self.tags.get(i, torch.zeros(2))",
        "a = self.tags.get(i, self.lists[0][:])",
        "a = self.tags.get(i, self.x[i] * 2)",
        "a = [[], []][i % 2]",
        "a = {0: [], 1: []}[i % 2]",
        "a = np.zeros(20)[: i + 1]",
        "a = self.lists[i] + [[]]",
        "a = [i]; a = a, a",
        "a = self.lists[i][:]; a = a, a",
        "b = self.t[i] * 2; a = b, b[: i + 1]",
        "b = self.x[i] * 2; a = b, torch.from_numpy(b[: i + 1])",
    ],
)
def test_rows_share_only_what_they_would(root, body):
    kind = from_cell([body, "return self.y[i], a"], Tagged)
    check(lambda: kind(root), collate_fn=append_to_all)


@pytest.mark.parametrize(
    "value", ["self.lists[i]", "torch.tensor(self.lists[i], dtype=torch.int8)"]
)
def test_ragged_values_beside_lifted_ones_go_to_a_collate_fn(root, value):
    kind = from_cell([f"return self.y[i], {value}"], Tagged)
    assert "is lifted" in check(lambda: kind(root), collate_fn=append_to_all).explain()


def test_a_layout_that_changes_within_an_epoch(root):
    def history(kind):
        dataset = from_cell(["return self.t[i] * 2"])(root)
        for batch in kind(dataset, 4, collate_fn=strides):
            dataset.t = dataset.t.transpose(2, 3)
            yield batch

    assert list(history(stoker.DataLoader)) == list(history(data.DataLoader))
