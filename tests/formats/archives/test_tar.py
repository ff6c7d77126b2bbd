"""Tar shards, as tables and as streams."""

import io
import tarfile

import pytest
from torchvision.transforms import v2

import stoker
from tests.formats.helpers import (
    write_tar,
)
from tests.support import same
from tests.vision_files import photo


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_shards(tmp_path, system, form):
    photo(9, 7).save(buffer := io.BytesIO(), "PNG")
    for shard in range(2):
        stems = [f"{'long/' * 25}v1.0/é{shard}{n}" for n in range(3)]
        members = [
            (f"{stem}.{name}", content)
            for stem in stems
            for name, content in {"seg.PNG": buffer.getvalue(), "cls": stem[-2:].encode()}.items()
        ]
        write_tar(tmp_path / f"{shard}.tar", [("._junk.cls", b"x"), *members], format=form)
    table = stoker.open(tmp_path)
    assert list(table.fields) == ["seg.png", "cls"] and table["_stem"][4] == "é11"
    assert table["cls"][[5, 0]].tolist() == [b"12", b"00"]
    for source in (table, stoker.stream(tmp_path)):
        [batch] = stoker.DataLoader(source.transform("seg.png", v2.PILToTensor()), 6)
        same(batch["seg.png"][5], v2.PILToTensor()(photo(9, 7)))
        assert batch["cls"] == [b"00", b"01", b"02", b"10", b"11", b"12"]


def test_links_and_late_fields_in_tar_shards(tmp_path):
    with tarfile.open(write_tar(tmp_path / "a.tar", [("d/1.x", b"one")]), "a") as archive:
        for name, kind, target in [
            ("d/2.x", tarfile.SYMTYPE, "1.x"),
            ("3.x", tarfile.LNKTYPE, "d/1.x"),
        ]:
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, target
            archive.addfile(link)
    assert stoker.open(tmp_path / "a.tar")["x"][:].tolist() == [b"one"] * 3
    late = write_tar(tmp_path / "b.tar", [("1.x", b""), ("2.x", b""), ("2.y", b"")])
    with pytest.raises(stoker.DataError, match="field 'y'.*fields="):
        list(stoker.stream(late))


def test_bad_tar_shards(tmp_path):
    members = [("a.x", b"1" * 600), ("a.y", b"2"), ("b.x", b"3")]
    data = write_tar(tmp_path / "a.tar", members).read_bytes()
    with pytest.raises(stoker.DataError, match="a.tar, row 1, field 'y'.*b.y"):
        stoker.open(tmp_path / "a.tar")[:]
    for damaged in (data[:700], data[:1536], data[:1540] + b"?" + data[1541:]):
        (tmp_path / "b.tar").write_bytes(damaged)
        for attempt in (stoker.open, lambda path: list(stoker.stream(path, ["x"]))):
            with pytest.raises(stoker.DataError, match="b.tar.*(truncated|damaged)"):
                attempt(tmp_path / "b.tar")
    packed = write_tar(tmp_path / "c.tar.gz", members, "w:gz")
    with pytest.raises(stoker.DataError, match="stoker.stream"):
        stoker.open(packed)
    assert [row["x"][:1] for row in stoker.stream(packed, ["x"])] == [b"1", b"3"]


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


@pytest.mark.parametrize("fields", [None, ["mp3"]])
@pytest.mark.parametrize("stems", [["a", "Song 2.0"], ["Song 2.0", "a"]])
@pytest.mark.parametrize("opener", [stoker.open, stoker.stream])
def test_an_error_points_to_a_dot_in_the_stem_of_a_member(tmp_path, opener, stems, fields):
    def read(stems):
        with tarfile.open(tmp_path / "a.tar", "w") as archive:
            for stem in stems:
                archive.addfile(tarfile.TarInfo(f"{stem}.mp3"))
        return list(opener(tmp_path / "a.tar", fields))

    with pytest.raises(stoker.DataError, match="first dot.*'0.mp3'"):
        read(stems)
    assert len(read([stem.replace(".", "_") for stem in stems])) == 2
