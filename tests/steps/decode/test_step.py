"""`decode` of paths and bytes, however they are stored."""

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torchvision import transforms as v1

import stoker
from tests.support import same
from tests.vision_files import encoded, planes, put, textured

IMAGES = [textured(12, 10, seed) for seed in range(4)]
EXPECTED = np.stack(list(map(planes, IMAGES)))
# A BMP whose last pixels are black ends in zeros, which NumPy strips from a string.
ENDS_IN_ZEROS = EXPECTED * (np.arange(10) > 0)[:, None].astype("u1")


def test_paths_in_a_csv(tmp_path):
    for number, image in enumerate(IMAGES):
        put(tmp_path / "data" / f"é{number}.png", encoded(image))
    (csv := tmp_path / "a.csv").write_text(
        "path,y\n" + "".join(f"é{n}.png,{n}\n" for n in range(5)), "utf-8"
    )
    table = stoker.open(csv).decode("path", root=tmp_path / "data")
    same(table["path"][:4], EXPECTED)
    for each in (table, table.transform("path", v1.RandomCrop(4))):
        with pytest.raises(stoker.DataError, match="listed in.*a.csv") as raised:
            each[:]
        assert (raised.value.path, raised.value.row) == (str(tmp_path / "data" / "é4.png"), 4)
    with pytest.raises(stoker.DataError, match=r"\.decode"):
        stoker.open(csv).transform("path", v1.ToTensor())

    def cached():
        return (
            stoker.open(csv)
            .subset([0])
            .decode("path", root=tmp_path / "data")
            .cache(disk=True)[0]["path"]
        )

    same(cached(), EXPECTED[0])
    put(tmp_path / "data" / "é0.png", encoded(IMAGES[1]))
    same(cached(), EXPECTED[1])


def test_records_of_bytes_or_paths(tmp_path):
    put(tmp_path / "1.png", encoded(IMAGES[1]))
    records = [{"bytes": encoded(image), "path": "elsewhere.png"} for image in IMAGES]
    pq.write_table(pa.table({"x": records}), tmp_path / "a.parquet")
    same(stoker.open(tmp_path / "a.parquet").transform("x", v1.PILToTensor())["x"][:], EXPECTED)
    records[1] = {"bytes": None, "path": "1.png"}
    pq.write_table(pa.table({"x": records}), tmp_path / "b.parquet")
    same(stoker.open(tmp_path / "b.parquet").decode("x", root=tmp_path)["x"][:], EXPECTED)


@pytest.mark.parametrize("layout", ["strings", "matrix", "opaque", "runs"])
def test_bytes_however_hdf5_holds_them(tmp_path, layout):
    files = [encoded(image.transpose(1, 2, 0), "BMP") for image in ENDS_IN_ZEROS]
    strings = np.array(files)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        if layout == "runs":
            file.create_dataset("x", (4,), h5py.vlen_dtype("u1"))[:] = [
                np.frombuffer(f, "u1") for f in files
            ]
        else:
            kinds = {"strings": strings, "matrix": strings.view("u1").reshape(4, -1)}
            file["x"] = kinds.get(layout, strings.view(f"V{strings.itemsize}"))
    table = stoker.open(tmp_path / "a.h5").select({"y": "x"})
    same(table.transform("y", v1.PILToTensor())["y"][:], ENDS_IN_ZEROS)
    same(stoker.concat([table, table]).decode("y")["y"][4:], ENDS_IN_ZEROS)
    clips = np.stack([ENDS_IN_ZEROS[:-1], ENDS_IN_ZEROS[1:]], 1)
    same(table.window({"y": [0, 1]}).transform("y", v1.PILToTensor())["y"][:], clips)
    same(table.decode("y").window({"y": [0, 1]}).transform("y", v1.PILToTensor())["y"][:], clips)
