"""Rows that fail, under `on_error="replace"`."""

import pytest
import torch

import stoker
from tests.formats.helpers import spoilt_table
from tests.support import ids


@pytest.mark.parametrize(
    "step", [lambda t: t, lambda t: t.map(dict), lambda t: t.map(dict).cache()]
)
@pytest.mark.parametrize("workers", [0, 2])
def test_bad_rows_are_replaced_repeatably_and_logged_once(tmp_path, caplog, step, workers):
    spoilt = spoilt_table(tmp_path)
    loader = stoker.DataLoader(
        step(spoilt), 6, True, seed=0, on_error="replace", num_workers=workers
    )
    epochs = [loader.set_epoch(0) or [row[0] for row in ids(loader, "data")] for _ in range(2)]
    assert epochs[0] == epochs[1] and len(epochs[0]) == 20
    assert set(epochs[0]) == set(range(20)) - {0, 5, 9, 12}
    assert len(caplog.records) == 4


def test_replacing_gives_up_if_nearly_all_is_bad(tmp_path):
    spoilt = spoilt_table(tmp_path)
    with pytest.raises(stoker.DataError, match="too many to replace"):
        list(stoker.DataLoader(spoilt.subset([0, 5, 9] * 20 + [1]), 8, on_error="replace"))


def test_a_whole_bad_batch_is_replaced(tmp_path):
    spoilt = spoilt_table(tmp_path)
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
