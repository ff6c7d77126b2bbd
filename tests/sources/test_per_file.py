"""A file for each row, read through templates or parsed one by one."""

import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.formats.arrays.pt import files as pt
from stoker.storage import page_cache, ranges
from tests.formats.helpers import one_batch, save_all, spoilt_table, tensor
from tests.support import numbers, same, write_h5


@given(st.lists(st.integers(0, 4200), min_size=1, max_size=3), st.data())
def test_tensors_that_move_from_file_to_file(tmp_path_factory, sizes, data):
    """Each read guesses that the largest lies where it did in the file before."""
    folder, items = tmp_path_factory.mktemp("moving"), []
    for n in range(6):
        items.append({f"t{k}": tensor(n + 9 * k, size + 1).byte() for k, size in enumerate(sizes)})
        torch.save(items[-1], folder / f"{n}{'_' * data.draw(st.sampled_from([0, 70, 200]))}.pt")
    names = data.draw(st.lists(st.sampled_from(list(items[0])), min_size=1, unique=True))
    expected = {name: torch.stack([item[name] for item in items]) for name in names}
    same(one_batch(stoker.open(folder).select(names)), expected)


def test_files_are_hinted_only_while_reads_wait_for_the_disk(tmp_path, monkeypatch):
    items = [tensor(n) for n in range(4)]
    column, hinted = stoker.open(save_all(tmp_path, items))["data"], []
    monkeypatch.setattr(ranges, "hint", lambda paths, files, *_: hinted.append(files.tolist()))
    monkeypatch.setattr(page_cache, "disk_reads", iter([0, 8, 8, 8, 8, 8]).__next__)
    for rows in ([0, 1], [3, 2], [1, 3]):
        same(column[rows], torch.stack(items)[rows].numpy())
    assert hinted == [[3, 2]]


def test_nested_fields_and_scalars_are_read_without_parsing_each_file(tmp_path, monkeypatch):
    labels = [5, 300, 70_000, -2] * 5
    items = [
        {"x": tensor(n), "meta": {"y": y, "w": n / 7}, "pair": (tensor(n, 2), True)}
        for n, y in enumerate(labels)
    ]
    parsed, parse = [], pt._describe
    monkeypatch.setattr(pt, "_describe", lambda file: parsed.append(file) or parse(file))
    table = stoker.open(save_all(tmp_path, items))
    batches = [table[n] for n in range(20)]
    assert 3 <= len(parsed) <= (4 if sys.platform == "win32" else 3)
    batch = one_batch(table)
    assert list(batch) == list(batches[0]) == ["x", "meta/y", "meta/w", "pair/0", "pair/1"]
    same(batch["meta/y"], torch.tensor(labels))
    same(batch["meta/w"], torch.arange(20.0).double() / 7)
    same(batch["pair/0"], torch.stack([item["pair"][0] for item in items]))


def test_differing_lengths_need_ragged_or_pad(tmp_path):
    items = [tensor(n, length, 2) for n, length in enumerate([3, 3, 5, 1])]
    table = stoker.open(save_all(tmp_path, items))
    with pytest.raises(stoker.DataError, match=r"2_+\.pt.*\(3, 2\).*\(5, 2\).*ragged=.*pad"):
        table[[2]]
    with pytest.raises(stoker.DataError, match="ragged="):
        table.select({"end": ("data", np.s_[-1:])}).pad("end")[[2]]
    ragged = stoker.open(tmp_path, ragged=["data"])
    same(one_batch(ragged)["data"], items)
    same(one_batch(ragged.subset([0, 1]))["data"], items[:2])
    same(
        one_batch(table.pad("data"))["data"],
        torch.nn.utils.rnn.pad_sequence(items, batch_first=True),
    )


def test_a_longer_list_is_not_cut_to_that_of_the_first_file(tmp_path):
    table = stoker.open(save_all(tmp_path, [{"b": [1, 2]}, {"b": [1, 2, 3]}]))
    for attempt in (lambda: table[1], stoker.DataLoader(table, 2).explain):
        with pytest.raises(stoker.DataError, match="lacks b/2.*as tensors"):
            attempt()


def test_each_bad_file_is_named(tmp_path):
    spoilt = spoilt_table(tmp_path)
    for row, words in {0: "truncated", 5: "float32.*int32", 9: "run code", 12: "truncated"}.items():
        with pytest.raises(stoker.DataError, match=words) as caught:
            spoilt[[1, row]]
        assert caught.value.path == str(tmp_path / f"{row}.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["npy", "npz", "npz compressed", "h5", "h5 gzip"])
def test_rows_file_for_numpy_and_hdf5(tmp_path, system, kind):
    x = numbers(6, 3, 4)
    for n, row in enumerate(x):
        path, row = (
            tmp_path / f"{n}.{kind[:3].strip()}",
            np.asfortranarray(row) if n == 2 else row.astype(">f4") if n == 4 else row,
        )
        if kind == "npy":
            np.save(path, row)
        elif "npz" in kind:
            (np.savez if kind == "npz" else np.savez_compressed)(path, data=row, y=n)
        else:
            write_h5(
                path, {"data": row, "y": [n]}, **({"compression": "gzip"} if "gzip" in kind else {})
            )
    table = stoker.open(tmp_path, rows="file")
    same(table[[4, 2, 2, 0, 5]]["data"], x[[4, 2, 2, 0, 5]])
    same(table["data"][[4, 2], 1:, 3], x[[4, 2], 1:, 3])
    assert kind == "npy" or table["y"][:].ravel().tolist() == list(range(6))


def test_no_file_is_opened_before_it_is_needed(tmp_path):
    torch.save(tensor(0), tmp_path / "0.pt")
    for n in range(1, 3000):
        (tmp_path / f"{n}.pt").touch()
    table = stoker.open(tmp_path).join({"y": np.arange(3000) * 2}, on="_stem", key=int)
    assert len(table) == 3000 and table["y"][2999] == 5998
