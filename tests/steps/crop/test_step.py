"""Crops against NumPy's slices."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import stoker
from tests.steps.helpers import BEFORE
from tests.support import Counted, numbers, same, write_h5


@given(
    st.sampled_from([None, 2, (3, 1)]),
    st.sampled_from([{}, {"chunks": (1, 2, 2)}]),
    st.sampled_from([0, "file"]),
    st.sampled_from(BEFORE[:3]),
    st.sampled_from([0, "1GB"]),
)
def test_crops_lie_where_their_origin_says(tmp_path_factory, stride, storage, rows, before, memory):
    stoker.configure(memory=memory)
    folder, late = tmp_path_factory.mktemp("crop"), before is BEFORE[1]
    volumes = [numbers(2, 7, 6), numbers(2, *((7, 6) if late and stride else (4, 9)), seed=1)]
    for number, volume in enumerate(volumes):
        write_h5(folder / f"{number}.h5", {"x": volume, "y": -volume}, **storage)
    table = before(stoker.open(folder, rows=rows)).crop(
        ["x", "y"], (3, 4), 1 if stride else 5, stride
    )
    table = table.select(
        {"x": ("x", np.s_[..., 1:]), "y": "y", "at": "_origin", "file": "_stem", "row": "_row"}
    )
    seen = [np.zeros_like(volume, bool) for volume in volumes]
    for batch in stoker.DataLoader(table, 7, True):
        for x, y, (top, left), file, row in zip(*batch.values(), strict=True):
            box = np.s_[slice(None) if rows == "file" else row, top : top + 3, left : left + 4]
            same(x.numpy(), volumes[int(file)][box][..., 1:])
            same(y.numpy(), -volumes[int(file)][box])
            seen[int(file)][box] = True
    assert (
        all(mask.all() for mask in seen) if stride else len(table) == (10 if rows == "file" else 20)
    )


def test_random_crops_reach_every_place_and_only_their_chunks_are_read():
    source = Counted(numbers(1, 40, 40), (1, 4, 4))
    table = stoker.open({"x": source}).crop("x", (38, 39), count=200)
    assert set(map(tuple, table["_origin"][:].tolist())) == {
        (top, left) for top in range(3) for left in range(2)
    }
    stoker.open({"x": source}).crop("x", (4, 4))[0]
    assert 1 <= len(source.reads) <= 4
