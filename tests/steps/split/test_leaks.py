"""No stored value reaches two parts of a split, and a split that shares none is not refused."""

from unittest import mock

import h5py
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import stoker
from stoker.steps.split import step as split
from tests.support import write_h5


def series(length=24, start=0):
    rows = np.arange(length)
    return stoker.open({"x": start + rows, "week": rows // 7, "sensor": rows % 2})


def documents():
    return stoker.open({"x": [np.full(5 + n, n + 1) for n in range(12)]})


def values(table):
    return set(np.ravel(table["x"][:]).tolist())


def shared(parts):
    """The values in more than one part."""
    found = [value for part in parts for value in values(part)]
    return {value for value in found if found.count(value) > 1}


def windowed(table, draw):
    low = draw(st.integers(-2, 0))
    return table.window(
        {"x": range(low, draw(st.integers(1, 3)))},
        draw(st.sampled_from(["drop", "repeat"])),
        draw(st.sampled_from([None, "sensor", "week"])),
        draw(st.integers(1, 5)),
    )


ROW_STEPS = [
    lambda table, draw: table.subset(slice(draw(st.integers(0, 3)), None)),
    lambda table, draw: table.subset(slice(None, None, -1)),
    lambda table, draw: table.subset([*range(len(table)), *[0] * draw(st.integers(0, 1))]),
    lambda table, draw: stoker.concat([table, table.subset(slice(0, draw(st.integers(0, 2))))]),
    lambda table, draw: stoker.concat([table.subset(slice(9, None)), table.subset(slice(0, 9))]),
    lambda table, draw: table.cache(),
    lambda table, draw: table.select(["x", "week", "sensor"]),
]


@given(st.data())
def test_a_split_is_refused_exactly_if_its_parts_share_a_value(data):
    draw, table = data.draw, series()
    for step in draw(st.lists(st.sampled_from(ROW_STEPS), max_size=2)):
        table = step(table, draw)
    has_copies = len(values(table)) < len(table)
    if draw(st.booleans()):
        try:
            table = windowed(table, draw)
        except stoker.DataError:  # every segment is shorter than the window
            assume(False)
        table = draw(st.sampled_from(ROW_STEPS[1:]))(table, draw)
    elif draw(st.booleans()):
        table = stoker.mix([table, series(8, 100)], [3, draw(st.integers(1, 2))])
    by = draw(st.sampled_from([None, "week", "sensor"]))
    assume(len(table) > 1 and (by is None or len(set(table[by][:].tolist())) > 1))
    arguments = [0.5, 0.5], draw(st.integers(0, 9)), by
    with mock.patch.object(split, "refuse_leaks"):
        unchecked = table.split(*arguments)
    if shared(unchecked):
        with pytest.raises(ValueError, match="leak"):
            table.split(*arguments)
    elif not has_copies:  # else a copy in the gap between two windows may count as used
        assert list(map(values, table.split(*arguments))) == list(map(values, unchecked))


def planes():
    return stoker.open({"x": np.arange(6 * 8).reshape(6, 8), "kind": np.arange(6) % 2})


def regions(size, stride):
    crops = planes().crop("x", size, stride=stride).select({"x": "x", "at": "_origin"})
    return crops.map(lambda row: {"x": row["x"], "is_left": row["at"][0] < 4})


@pytest.mark.parametrize(
    ("leaking", "remedy", "following"),
    [
        (
            lambda: documents().pack("x", 8, split=True).cache().split([0.7, 0.3]),
            "Split before .pack",
            lambda: [part.pack("x", 1, split=True) for part in documents().split([0.7, 0.3])],
        ),
        (
            lambda: documents().pack("x", 8, split=True).split([0.7, 0.3], by="_row"),
            "pieces of one document",
            lambda: documents().pack("x", 16, value=-1).select({"x": ("x", 0)}).split([0.7, 0.3]),
        ),
        (
            lambda: series().window({"x": range(3)}).split([0.5, 0.5], by="week"),
            "cut a series in two with .subset",
            lambda: [series().subset(p).window({"x": range(3)}) for p in np.s_[:14, 14:]],
        ),
        (
            lambda: series().window({"x": range(3)}, by="sensor").split([0.5, 0.5]),
            "the by= that .window got",
            lambda: series().window({"x": range(3)}, by="sensor").split([1, 1], by="sensor"),
        ),
        (
            lambda: planes().crop("x", 4, count=3).split([0.5, 0.5]),
            "by='_index'",
            lambda: planes().crop("x", 4, count=3).split([0.5, 0.5], by="_index"),
        ),
        (
            lambda: planes().crop("x", 4, stride=4).split([0.5, 0.5]),
            "Split before .crop",
            lambda: [part.crop("x", 4, stride=4) for part in planes().split([0.5, 0.5])],
        ),
        (
            lambda: regions(4, 2).split([0.5, 0.5], by="is_left"),
            "crops of one row",
            lambda: regions(4, 4).split([0.5, 0.5], by="is_left"),
        ),
        (
            lambda: regions(3, 3).split([0.5, 0.5], by="is_left"),  # the last box is flush
            "crops of one row",
            lambda: regions(2, 3).split([0.5, 0.5], by="is_left"),
        ),
        (
            lambda: stoker.concat([series()] * 2).split([0.5, 0.5]),
            "by='_index'",
            lambda: stoker.concat([series()] * 2).split([0.5, 0.5], by="_index"),
        ),
        (
            lambda: stoker.mix([series(), series(4, 100)], [1, 1]).split([0.5, 0.5]),
            "Split each source",
            lambda: [
                stoker.mix(parts, [1, 1])
                for parts in zip(
                    *(t.split([0.5, 0.5]) for t in (series(), series(4, 100))), strict=True
                )
            ],
        ),
    ],
)
def test_the_remedy_for_a_leak_mends_it(leaking, remedy, following):
    with pytest.raises(ValueError, match=f"leak.*{remedy}"):
        leaking()
    parts = following()
    assert all(map(len, parts)) and not shared(parts)


def test_rows_that_are_paired_by_position_leak_and_those_looked_up_by_key_do_not():
    table = series()
    following = table.subset(slice(1, None)).select({"next": "x"})
    with pytest.raises(ValueError, match="leak"):
        table.subset(slice(0, -1)).join(following).split([0.5, 0.5])
    named = table.join(stoker.open({"sensor": [0, 1], "height": [5, 9]}), on="sensor")
    assert not shared(named.join(table.select({"y": "x"})).split([0.5, 0.5]))


def test_the_check_does_not_list_the_rows_of_a_long_series():
    tokens = stoker.open({"x": np.broadcast_to(np.uint8(1), 10**11)})
    chunks = tokens.subset(slice(1, None)).window({"x": [0, 10**7 - 1]}, stride=10**7)
    assert list(map(len, chunks.split([9000, 999]))) == [9000, 999]


def test_a_file_that_is_opened_twice_holds_the_same_rows(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"a/x": np.arange(8), "b/x": np.arange(8, 16)})
    twice = stoker.concat([stoker.open(path, group="a"), stoker.open(path, group="a").map(dict)])
    with pytest.raises(ValueError, match="leak.*by='_index'"):
        twice.split([0.5, 0.5])
    assert not shared(twice.split([0.5, 0.5], by="_index"))
    with h5py.File(path) as file:
        for opened in (lambda name: stoker.open(path, group=name), lambda x: stoker.open(file[x])):
            parts = stoker.concat([opened("a"), opened("b")]).split([0.5, 0.5])
            assert values(parts[0]) ^ values(parts[1]) == set(range(16))
