"""A cache on disk never gives old rows, and is kept where all that it depends on can be seen."""

import os
import textwrap

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import zarr
from PIL import Image

import stoker
from stoker.storage import cache_folder
from stoker.storage.files import File
from tests.support import run_script, write_h5

IMPORTS = """
import collections, dataclasses, enum, functools, json, linecache, math, operator, pathlib, re
import types, typing
import numpy as np, scipy.io, scipy.sparse, torch
from torchvision import tv_tensors
"""

# Each defines `g`, which multiplies by K. `side` is a folder whose files hold K too.
SEEN = {
    "a constant": "g = lambda x: x * K",
    "a default": "def g(x, *, k=K): return x * k",
    "a closure": "g = (lambda k: lambda x: x * k)(K)",
    "a module in a closure": "g = (lambda m: lambda x: m.multiply(x, K))(np)",
    "an attribute": "def g(x): return x * g.k\ng.k = K",
    "recursion": "def g(x, n=K): return x + g(x, n - 1) if n else 0",
    "a comprehension": "k = K\ng = lambda x: sum([x for _ in range(k)])",
    "partial": "g = functools.partial(operator.mul, K)",
    "a decorator": "def d(f): return functools.wraps(f)(lambda x: f(x) * K)\ng = d(np.abs)",
    "a dict's method": "get = {'k': K}.get\ng = lambda x: x * get('k')",
    "a set": "s = {(K,), 'a'}\ng = lambda x: x * (2 if (2,) in s else 3)",
    "a pattern": "p = re.compile('a' * K, re.I)\ng = lambda x: len(p.match('aaaa')[0])",
    "an array": "a = np.array([K], 'f4')\ng = lambda x: np.linalg.norm(np.asarray(a) * x)",
    "a tensor": "t = torch.tensor([K])\ng = lambda x: torch.cat([t, torch.zeros(1)]).sum() * x",
    "a layer": "m = torch.nn.ConstantPad1d(1, K)\ng = lambda x: m(torch.zeros(1))[0] * x",
    "functions with one name": "pool = pools[K - 2]\n"
    "g = lambda x: 1 + len(pool(torch.ones(1, 2), 2)[0])",
    "a module of one's own": "m = types.ModuleType('m')\nm.k = K\ng = lambda x: x * m.k",
}
UNSEEN = {
    "lru_cache": "@functools.lru_cache\ndef g(x): return x * K",
    "singledispatch": "g = functools.singledispatch(abs)\ng.register(float, lambda x: x * K)",
    "vectorize": "g = np.vectorize(lambda x: x * K)",
    "frompyfunc": "g = np.frompyfunc(lambda x: x * K, 1, 1)",
    "no_grad": "@torch.no_grad()\ndef g(x): return x * K",
    "NamedTuple": "class C(typing.NamedTuple):\n def k(_): return K\nc = C()\ng = lambda x: c.k()",
    "enum": "class E(enum.Enum):\n A = 1\n def k(_): return K\na = E.A\ng = lambda x: a.k()",
    "str": "class S(str):\n def k(_): return K\ns = S()\ng = lambda x: s.k()",
    "dict": "class D(dict):\n def __missing__(*_): return K\nd = D()\ng = lambda x: d[x]",
    "dataclass": "@dataclasses.dataclass\nclass C:\n k: int = K\nc = C()\ng = lambda x: c.k",
    "a masked array": "a = np.ma.array([2, 3], mask=[K != 2, K != 3])\ng = lambda x: a.sum()",
    "a tv_tensor": "m = tv_tensors.Mask([[K]])\ng = lambda x: m.sum()",
    "itemgetter": "get = operator.itemgetter(K)\ng = lambda x: get(range(9))",
    "a module as an argument": "h = lambda m: m.load(side + '/k.npy')\ng = lambda x: h(np)",
    "open": "g = lambda x: int(open(side + '/k.txt').read())",
    "a path": "p = pathlib.Path(side, 'k.txt')\ng = lambda x: int(p.read_text())",
    "np.load under another name": "fetch = np.load\ng = lambda x: fetch(side + '/k.npy')",
    "open_memmap": "g = lambda x: np.lib.format.open_memmap(side + '/k.npy', 'r')[()]",
    "DataSource": "g = lambda x: int(next(np.lib.npyio.DataSource().open(side + '/k.txt')))",
    "from_file": "g = lambda x: torch.from_file(side + '/k.txt', size=1, dtype=torch.uint8) - 48",
}


def rows_with(folder, helper, factor, disk=True):
    (folder / "k.txt").write_text(str(factor))
    np.save(folder / "k.npy", factor)
    space = {"__name__": "notebook", "side": str(folder)}
    space["pools"] = torch.nn.functional.max_pool1d, torch.nn.functional.adaptive_max_pool1d
    code = IMPORTS + helper.replace("K", str(factor))
    exec(code + "\ndef f(row): return {'y': float(g(float(row['x'])))}", space)
    return stoker.open({"x": np.ones(2)}).map(space["f"]).cache(disk=disk)["y"][:].tolist()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SEEN | UNSEEN)
def test_a_changed_helper_gives_new_rows(tmp_path, caplog, name):
    for factor in (2, 3, 2):
        assert rows_with(tmp_path, (SEEN | UNSEEN)[name], factor) == [factor] * 2
    assert len(cache_folder.entries()) == (2 if name in SEEN else 0)
    assert ("pass a label" in caplog.text) == (name in UNSEEN)


def test_a_label_vouches_for_what_is_unseen_and_no_more(tmp_path):
    helper = "g = lambda x: np.load(side + '/k.npy')"
    assert [rows_with(tmp_path, helper, k, "v1")[0] for k in (2, 3)] == [2, 2]
    helper = "c = collections.namedtuple('C', 'k')(K)\ng = lambda x: c.k"
    assert [rows_with(tmp_path, helper, k, "v1")[0] for k in (2, 3)] == [2, 3]


@pytest.mark.slow
def test_a_key_is_the_same_in_another_process(tmp_path):
    code = """
        import re, numpy as np, stoker, torch
        from torchvision.transforms import v2
        words, resize = {"a", "b", ("c", 1)}, v2.Compose([v2.Resize(2), v2.Normalize([0], [1])])
        def f(row):
            small = resize(torch.from_numpy(row["x"]))
            return {"x": np.tanh(small.numpy()), "n": len(re.findall("a", "aa")) + len(words)}
        stoker.open({"x": np.ones((2, 1, 4, 4))}).transform("x", resize).map(f).cache(disk=True)[0]
    """
    run_script(tmp_path, code, env={"PYTHONHASHSEED": "1"})
    run_script(
        tmp_path, "import scipy.signal\n" + textwrap.dedent(code), env={"PYTHONHASHSEED": "2"}
    )
    assert len(cache_folder.entries()) == 1


WRITERS = {
    "a.jsonl": lambda path, n: path.write_text(f'{{"data": {n}}}\n'),
    "a.csv": lambda path, n: path.write_text(f"data\n{n}\n"),
    "a.parquet": lambda path, n: pq.write_table(pa.table({"data": [n]}), path),
    "a.npz": lambda path, n: np.savez_compressed(path, data=[n]),
    "a.h5": lambda path, n: write_h5(path, {"data": [n]}, compression="gzip"),
    "a.pt": lambda path, n: torch.save({"data": n}, path),
    "a.png": lambda path, n: Image.new("RGB", (1, 1), (n, n, n)).save(path),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("in_memory_first", [False, True])
def test_an_old_table_stores_no_rows_under_a_new_file(tmp_path, name, in_memory_first):
    def value(table):
        return np.max(*table[0].values())

    WRITERS[name](path := tmp_path / name, 1)
    opened = (lambda: stoker.open(path).cache()) if in_memory_first else lambda: stoker.open(path)
    assert value(old := opened()) == 1
    before, changed = path.stat(), File(str(path)).changed
    while File(str(path)).changed == changed:
        WRITERS[name](path, 2)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` does
    try:
        assert value(old.cache(disk=True)) in (1, 2)
    except stoker.DataError as error:
        assert "has changed" in str(error)
    assert value(opened().cache(disk=True)) == 2


def test_a_filled_cache_stores_no_rows_under_a_new_function():
    factor = [2]
    table = stoker.open({"x": np.ones(2)}).map(lambda row: {"x": row["x"] * factor[0]})
    assert (filled := table.cache())[0]["x"] == 2
    factor[0] = 3
    assert filled.cache(disk=True)[0]["x"] == table.cache().cache(disk=True)[0]["x"] == 3


@pytest.mark.parametrize("chunks", [None, (2,)])
@pytest.mark.parametrize("pick", [lambda x: x, lambda x: x["data"], lambda x: {"data": x["data"]}])
def test_h5py_objects_of_one_file_have_caches_of_their_own(tmp_path, pick, chunks):
    arrays = {"train/data": np.full(4, 1), "val/data": np.full(4, 2)}
    with h5py.File(write_h5(tmp_path / "a.h5", arrays, chunks=chunks)) as file:
        tables = [stoker.open(pick(file[x])).cache(disk=True) for x in ("train", "val", "train")]
        assert [table[0]["data"] for table in tables] == [1, 2, 1]
    assert len(cache_folder.entries()) == 2


def test_one_label_for_two_arrays_of_another_library():
    arrays = [zarr.array(np.full(length, n)) for n, length in ((1, 4), (2, 4), (2, 3), (1, 4))]
    tables = [stoker.open({"x": x}).cache(disk="v1") for x in arrays]
    assert [table["x"][:].tolist() for table in tables] == [x[:].tolist() for x in arrays]
    assert len(cache_folder.entries()) == 3
