"""Files as people save them: each reads as its library reads it, or is named for what it is."""

import gzip
import io
import json
import lzma
import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import netcdf_file, savemat

import stoker
from tests import vision_files
from tests.formats.test_per_file import write_tar
from tests.support import numbers, same


def everything(source, field, **options):
    return [row[field] for row in stoker.stream(source, **options)]


@pytest.mark.parametrize("memory", ["1GB", "1"])
def test_a_pt_file_with_a_list_of_samples(tmp_path, monkeypatch, memory):
    monkeypatch.setenv("STOKER_MEMORY", memory)
    matrix = torch.arange(20.0).reshape(4, 5)
    samples = [{"x": matrix[:, n], "y": n, "t": str(n), "r": torch.ones(n + 1)} for n in range(5)]
    torch.save(samples, tmp_path / "dicts.pt")
    torch.save([(matrix[n].numpy(), n) for n in range(4)], tmp_path / "pairs.pt")
    torch.save([matrix, matrix[:, 0]], tmp_path / "columns.pt")
    [batch] = stoker.DataLoader(stoker.open(tmp_path / "dicts.pt", rows=0), 5)
    same(batch["x"], matrix.T)
    assert (batch["y"].tolist(), batch["t"], list(map(len, batch["r"]))) == (
        [0, 1, 2, 3, 4],
        list("01234"),
        [1, 2, 3, 4, 5],
    )
    same(stoker.open(tmp_path / "pairs.pt", rows=0)["0"][:], matrix.numpy())
    same(stoker.open(tmp_path / "columns.pt", rows=0)["1"][:], matrix[:, 0].numpy())


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_pt_file_with_numpy_values(tmp_path, protocol):
    def sample(n):
        return {
            "x": numbers(2, 3, seed=n) - 50,
            "fortran": np.asfortranarray(numbers(2, 3, dtype=">i2", seed=n)),
            "none": np.zeros((0, 2)),
            "y": np.int64(200 * n),
            "flag": np.bool_(n),
            "name": np.str_(f"é{n}"),
        }

    for n in range(3):
        torch.save(sample(n) | {"t": torch.ones(1)}, tmp_path / f"{n}.pt", pickle_protocol=protocol)
    batch = stoker.open(tmp_path, list(sample(0)))[:]
    same(batch, {name: np.stack([sample(n)[name] for n in range(3)]) for name in batch})


def test_a_pt_file_with_numpy_objects_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"x": np.array([Payload()])}, tmp_path / "0.pt")
    with pytest.raises(stoker.DataError, match="would run code"):
        stoker.open(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_compressed_arrays(tmp_path):
    torch.save(torch.ones(2), out := io.BytesIO())
    (tmp_path / "0.pt.xz").write_bytes(lzma.compress(out.getvalue()))
    assert stoker.open(tmp_path)[0]["data"].tolist() == [1, 1]
    np.save(out := io.BytesIO(), values := np.asfortranarray(numbers(4, 3)))
    (tmp_path / "a.npy.gz").write_bytes(gzip.compress(out.getvalue()))
    same(stoker.open(tmp_path / "a.npy.gz")["data"][:], values)
    (tmp_path / "a.h5.gz").write_bytes(gzip.compress(bytes(99)))
    with pytest.raises(stoker.DataError, match="compressed with gzip.*Decompress"):
        stoker.open(tmp_path / "a.h5.gz")


def test_safetensors(tmp_path):
    for n in range(3):
        tensors = {"x": torch.full((2, 3), n, dtype=torch.bfloat16), "y": torch.tensor([n, 7])}
        safetensors.torch.save_file(tensors, tmp_path / f"{n}.safetensors", {"by": f"m{n}"})
    [batch] = stoker.DataLoader(stoker.open(tmp_path, ["x", "y", "@by"]), 6)
    same(batch["x"], torch.arange(3, dtype=torch.bfloat16).repeat_interleave(6).reshape(6, 3))
    assert batch["@by"][1:3] == ["m0", "m1"]
    assert stoker.open(tmp_path, rows="file")["y"][:].tolist() == [[0, 7], [1, 7], [2, 7]]
    (path := tmp_path / "0.safetensors").write_bytes(path.read_bytes()[:-1])
    with pytest.raises(stoker.DataError, match="truncated"):
        stoker.open(path)


def test_bfloat16_under_pytorchs_loader():
    columns = {"x": torch.ones(4, 3, dtype=torch.bfloat16), "y": torch.arange(4).bfloat16()}
    for kind in (torch.utils.data.DataLoader, stoker.DataLoader):
        same(list(kind(torch.utils.data.ConcatDataset([stoker.open(columns)]), 4)), [columns])


@pytest.mark.parametrize("memory", ["1GB", "1"])
@given(
    st.lists(st.text('a é\t\x0b\u2028,"', max_size=4), min_size=1, max_size=9),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.booleans(),
)
def test_text_has_a_row_for_each_line(tmp_path_factory, memory, lines, end, encoding, is_closed):
    stoker.configure(memory=memory)
    text = end.join(lines) + end * (is_closed or not lines[-1])
    (path := tmp_path_factory.mktemp("text") / "a.txt").write_bytes(text.encode(encoding))
    options = {"encoding": encoding}
    assert stoker.open(path, **options)["text"][::-1].tolist() == lines[::-1]
    assert everything(path, "text", **options) == lines


def test_minor_formats_give_way_in_a_folder(tmp_path):
    (tmp_path / "a.txt").write_text('{"x": 1}\n')
    assert stoker.open(tmp_path)["x"][:].tolist() == [1]
    (tmp_path / "a.txt").write_text("x\n1\n")
    assert stoker.open(tmp_path, format="csv")["x"][:].tolist() == [1]
    (tmp_path / "README.md").write_text("about")
    assert stoker.open(tmp_path)["text"][:].tolist() == ["x", "1"]
    vision_files.photo(4, 4).save(tmp_path / "a.png")
    safetensors.torch.save_file({"x": torch.ones(1)}, tmp_path / "a.safetensors")
    assert list(stoker.open(tmp_path).fields) == ["image"]
    assert len(stoker.open(tmp_path, format="text")) == 2


@pytest.mark.parametrize("indent", [None, 0, 2])
def test_json_documents(tmp_path, caplog, indent):
    records = [{"q": 'a}"], \n', "n": [1, 2]}, {"q": "b", "n": []}]
    document = {"about": {"data": [0], "e": {}}, "data": records, "deep": {"er": records[1:]}}
    (path := tmp_path / "a.json").write_text(json.dumps(document, indent=indent))
    questions = [record["q"] for record in records]
    assert stoker.open(path, group="data")["q"][:].tolist() == questions
    assert everything(path, "q", group="deep/er") == ["b"] and not caplog.text
    assert stoker.open(path, list(document))[0] == document
    for group, words in (("date", "keys there are: 'about', 'data'"), ("deep", "expected a list")):
        with pytest.raises(stoker.DataError, match=words):
            stoker.open(path, group=group)
    path.write_text(json.dumps(document, indent=indent)[:-9])
    with pytest.raises(stoker.DataError, match="truncated"):
        stoker.open(path, group="data")
    path.write_text("\n".join(json.dumps(record, indent=indent) for record in records))
    (tmp_path / "b.json").write_text(json.dumps(records[0], indent=indent))
    assert stoker.open(tmp_path)["q"][:].tolist() == [*questions, questions[0]]


@pytest.mark.parametrize(
    "text",
    [
        " 0.01  18.0   2\n 0.02   0.0   7\n10.03   0.0  17\n",
        "0.01 18.0 2\r\n0.02  0.0 7\r\n\r\n10.03 \t0.0 17  ",
        "# houses\n0.01  18.0  2\n0.02  0.0  7\n# more\n10.03  0.0  17\n",
        "a b c\n0.01 18.0 2\n0.02 0.0 7\n10.03 0.0 17\n",
        '0.01  18.0  2\t"a b"\n0.02  0.0  7\t"c"\n10.03  0.0  17\t"d  e"\n',
    ],
)
def test_columns_aligned_with_white_space(tmp_path, text):
    (path := tmp_path / "a.data").write_bytes(text.encode())
    for options in ({}, {"delimiter": r"\s+"}):
        columns = [c.tolist() for c in stoker.open(path, format="csv", **options)[:].values()]
        assert columns[:3] == [[0.01, 0.02, 10.03], [18, 0, 0], [2, 7, 17]]
        assert columns[3:] in ([], [["a b", "c", "d  e"]])


def test_brace_patterns(tmp_path):
    for number in (8, 9, 10, 12):
        np.save(tmp_path / f"part-{number:03}.npy", [number])
    assert stoker.open(tmp_path / "part-{008..010}.npy")["data"][:].tolist() == [8, 9, 10]
    assert stoker.open(tmp_path / "part-{01,00}*.npy")["data"][:].tolist() == [10, 12, 8, 9]
    with pytest.raises(stoker.DataError, match="part-011.npy: no such file"):
        stoker.open(tmp_path / "part-{010..012}.npy")
    (folder := tmp_path / "{a,b}").mkdir()
    np.arange(4, dtype="u2").tofile(folder / "{1..2}.npy")
    for source in (folder, folder / "*.npy", folder / "{1..2}.npy"):
        assert len(stoker.open(source, dtype="u2")) == 4


def test_tar_members_by_several_extensions(tmp_path):
    members = [("a.jpg", b"1"), ("a.png", b"0"), ("b.PNG", b"2"), ("c.jpg", b"3")]
    write_tar(path := tmp_path / "a.tar", members)
    for source in (stoker.open, stoker.stream):
        assert [row["image"] for row in source(path, {"image": "jpg;PNG;webp"})] == [
            b"1",
            b"2",
            b"3",
        ]
        with pytest.raises(stoker.DataError, match="jpg;png"):
            list(source(path, "jpg"))
    write_tar(path, [("a.txt", b""), ("b.txt", b""), ("a.jpg", b""), ("b.jpg", b"")])
    with pytest.raises(stoker.DataError, match="do not lie together"):
        list(stoker.stream(path))


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
PAGE = b"\n<!DOCTYPE html>\n<html><body>404</body></html>\n"
NAMES = "a.h5 a.npy a.npz a.pt a.parquet a.arrow a.safetensors a.tar a.jsonl.gz a.csv a.txt a.jpg a"


@pytest.mark.parametrize("name", NAMES.split())
@pytest.mark.parametrize(("data", "words"), [(POINTER, "git lfs pull"), (PAGE, "HTML page")])
def test_placeholders_are_named(tmp_path, name, data, words):
    (tmp_path / name).write_bytes(data)
    for options in ({}, {"dtype": "u1"}):
        with pytest.raises(stoker.DataError, match=words) as error:
            stoker.open(tmp_path / name, **options)[0]
        assert error.value.path == str(tmp_path / name)


def test_a_placeholder_among_samples_fails_its_own_row(tmp_path):
    torch.save(torch.ones(1), tmp_path / "0.pt")
    (tmp_path / "1.pt").write_bytes(POINTER)
    table = stoker.open(tmp_path)
    assert table[0]["data"] == 1
    with pytest.raises(stoker.DataError, match="1.pt.*LFS"):
        table[1]


def test_other_formats_are_named(tmp_path):
    (tmp_path / "a.hdf").write_bytes(b"\x0e\x03\x13\x01" + bytes(300))
    savemat(tmp_path / "a.mat", {"x": np.ones(2)})
    netcdf_file(tmp_path / "a.nc", "w").close()
    (tmp_path / "a.pt").write_bytes(pickle.dumps({"x": np.ones(2)}))
    with zipfile.ZipFile(tmp_path / "a.csv", "w") as archive:
        archive.writestr("a.csv", "x\n1\n")
    for form in ("fixed", "table"):
        frame = pd.DataFrame({"a": [1.0, 2], "n": [4, 5]})
        frame.to_hdf(tmp_path / f"{form}.h5", key="df", format=form)
    expected = {
        "a.hdf": "HDF4",
        "a.mat": "v7.3",
        "a.nc": "netCDF-3",
        "a.pt": "a pickle",
        "a.csv": "zip",
    }
    for name, words in (expected | dict.fromkeys(["fixed.h5", "table.h5"], "read_hdf")).items():
        with pytest.raises(stoker.DataError, match=words) as error:
            stoker.open(tmp_path / name)
        assert "damaged" not in str(error.value)
