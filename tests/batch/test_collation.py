"""`stoker.collate` against PyTorch's default."""

import collections
import io
from collections.abc import Mapping
from dataclasses import dataclass

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

import stoker
from stoker.batch import buffers, collation
from tests.support import same

Point = collections.namedtuple("Point", "x y")


def described(batch):
    """Return all that a user can tell of a batch, in a form that `==` compares."""
    if isinstance(batch, torch.Tensor):
        values = None if batch.is_meta else repr(batch.tolist())
        layout = (batch.shape, batch.stride(), batch.storage_offset())
        return type(batch), batch.dtype, batch.device, batch.requires_grad, layout, values
    if isinstance(batch, Mapping):
        return type(batch), [(key, described(value)) for key, value in batch.items()]
    if isinstance(batch, list | tuple):
        return type(batch), [described(item) for item in batch]
    return repr(batch)


def check(samples):
    try:
        expected = default_collate(samples)
    except Exception as error:
        with pytest.raises(type(error)) as caught:
            stoker.collate(samples)
        assert caught.type is type(error) and str(error) in str(caught.value)
    else:
        assert described(stoker.collate(samples)) == described(expected)


def arrays(dtype, shape, channels_last):
    def make(seed):
        array = np.random.default_rng(seed).integers(0, 100, shape).astype(dtype)
        if channels_last and len(shape) > 2:
            return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)
        return array

    return st.integers(0, 9).map(make)


# Each of these draws a strategy, from which all samples of a batch are then drawn.
SHAPES = st.lists(st.sampled_from([2, 3, 1, 2, 0]), max_size=5).map(tuple)
DTYPES = ["f4", "i8", "?", "u1", "f2", "f8", "u2", "u8", "c8"]
ARRAYS = st.builds(arrays, st.sampled_from([*DTYPES, ">i4", "O", "U2"]), SHAPES, st.booleans())
TENSORS = st.builds(arrays, st.sampled_from(DTYPES), SHAPES, st.booleans()).map(
    lambda drawn: drawn.map(torch.from_numpy)
)
SCALARS = st.sampled_from(DTYPES).map(lambda code: st.integers(0, 99).map(np.dtype(code).type))
INTS = st.integers(-(2**63), 2**63 - 1)
HUGE = st.sampled_from([2**63, -(2**63) - 1, 2**64, 10**400])
NUMBERS = st.lists(
    st.sampled_from([INTS, st.floats(), st.booleans(), HUGE]), min_size=1, max_size=3
).map(st.one_of)
OTHERS = st.sampled_from([st.text(max_size=2), st.binary(max_size=2), st.none()])


def containers(children):
    makers = st.sampled_from(
        [
            tuple,
            list,
            lambda items: dict(zip("zax", items, strict=False)),
            lambda items: collections.OrderedDict(enumerate(items)),
            lambda items: Point(items[:1], items[1:]),
            collections.deque,
        ]
    )
    alike = st.builds(
        lambda make, items: st.tuples(*items).map(make), makers, st.lists(children, max_size=3)
    )
    return st.one_of(alike, st.builds(st.one_of, children, children))


SAMPLES = st.recursive(NUMBERS | ARRAYS | TENSORS | SCALARS | OTHERS, containers, max_leaves=4)
FLOATS = st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16])


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=settings().max_examples * 5)
@given(SAMPLES.flatmap(lambda s: st.lists(s, min_size=1, max_size=4)), FLOATS, st.booleans())
def test_any_batch_is_collated_as_by_pytorch(samples, default_dtype, counts_as_large):
    before = torch.get_default_dtype()
    with pytest.MonkeyPatch.context() as patch:
        if counts_as_large:
            patch.setattr(collation, "_MIN_LARGE_ARRAY_BYTES", 1)
            patch.setattr(collation, "_MIN_LARGE_TENSOR_BYTES", 1)
        torch.set_default_dtype(default_dtype)
        try:
            check(samples)
        finally:
            torch.set_default_dtype(before)


def rows_of_every_kind():
    return [
        {"a": (n, n / 2, n > 0, "s"), "b": [np.ones(2), np.int8(n)], "c": Point(torch.ones(2), n)}
        for n in range(3)
    ]


@dataclass
class Counting:
    """A function for PyTorch's table that cannot be hashed."""

    def __call__(self, batch, *, collate_fn_map):
        return len(batch), collate_fn_map is default_collate_fn_map


@pytest.mark.parametrize(
    "kind", [*default_collate_fn_map, bool, np.int8, dict, Mapping, tuple, (list, set), object]
)
def test_a_changed_table_is_followed(monkeypatch, kind):
    check(rows_of_every_kind())
    monkeypatch.setitem(default_collate_fn_map, kind, Counting())
    check(rows_of_every_kind())


def test_the_default_device_is_followed():
    rows = rows_of_every_kind()
    with torch.device("meta"):
        check(rows)


def test_large_tensors_are_stacked_into_the_pool():
    rows = [torch.full((1 << 22,), float(n)) for n in range(2)]
    before = set(buffers._leased)
    batch = stoker.collate(rows)
    assert batch.data_ptr() in set(buffers._leased) - before
    assert torch.equal(batch, torch.stack(rows))
    assert stoker.collate([rows[0], rows[1].requires_grad_()]).requires_grad


@pytest.mark.parametrize("workers", [0, 1])
def test_channels_last_tensors_get_pytorchs_strides(workers):
    clip = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    ours, theirs = (
        list(torch.utils.data.DataLoader([clip] * 2, 2, **options))
        for options in (
            {"num_workers": workers, "collate_fn": stoker.collate},
            {"num_workers": workers},
        )
    )
    assert described(ours) == described(theirs)


@pytest.mark.parametrize(
    "dtype", ["<f4", "?", h5py.enum_dtype({"cat": 0, "dog": 1}, "i2")], ids=str
)
def test_rows_from_h5py_are_collated_as_by_pytorch(dtype):
    with h5py.File(io.BytesIO(), "w") as file:
        file["x"] = np.eye(4).astype(dtype)
        rows = [file["x"][number] for number in (2, 0, 3)]
    same(stoker.collate(rows), default_collate(rows))


@pytest.mark.parametrize("count", [2, 200])
def test_arrays_get_pytorchs_layout_and_may_be_flipped(count):
    array = np.arange(120, dtype="f4").reshape(2, 3, 4, 5)
    for view in (array.T, array[::-1], np.moveaxis(array, -1, 1)):
        expected = default_collate([view if min(view.strides) > 0 else view.copy()] * count)
        assert described(stoker.collate([view] * count)) == described(expected)
