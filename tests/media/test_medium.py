"""The medium of the architecture page gets all that the page promises."""

import struct

import numpy as np
import pytest

import stoker
from stoker.formats import registry as formats
from stoker.media import item_cache, registry
from tests.pages import ROOT, run
from tests.support import numbers, same

FLOWS = [numbers(2, 6 + n % 2, 9, dtype="f4", seed=n) for n in range(6)]


def encoded(flow):
    size = struct.pack("<2I", flow.shape[2], flow.shape[1])
    return b"PIEH" + size + flow.transpose(1, 2, 0).tobytes()


@pytest.fixture
def boxes(monkeypatch):
    """Registers the medium for one test, and lists the boxes that it decodes."""
    medium, seen = run(ROOT / "docs/architecture.md")["OpticalFlow"], []
    for names in (registry.MEDIA, formats.FORMATS):
        monkeypatch.setitem(names, "flow", None)  # so that it is removed afterwards
    monkeypatch.setitem(formats._BY_EXTENSION, ".flo", None)
    registry.register(medium)
    decode = medium.decode
    monkeypatch.setattr(medium, "decode", lambda *given: seen.append(given[2]) or decode(*given))
    return seen


@pytest.fixture
def folder(tmp_path):
    for number, flow in enumerate(FLOWS):
        (home := tmp_path / ("calm", "windy")[number // 3]).mkdir(exist_ok=True)
        (home / f"{number}.flo").write_bytes(encoded(flow))
    return tmp_path


def test_a_folder_opens_with_labels_and_options(boxes, folder):
    table = stoker.open(folder, scale=2, ragged="flow")
    assert repr(table.fields["flow"]) == "float32[2, ?, ?]"
    assert list(table.fields["label"].names) == ["calm", "windy"]
    loader = stoker.DataLoader(table, 6)
    for _ in range(2):
        [batch] = loader
        same([flow.numpy() for flow in batch["flow"]], [2 * flow for flow in FLOWS])
        assert batch["label"].tolist() == [0, 0, 0, 1, 1, 1]
        batch["flow"][0].zero_()
    assert len(boxes) == len(FLOWS)


def test_it_is_found_by_its_signature(boxes, folder):
    (nameless := folder / "nameless").write_bytes(encoded(FLOWS[0]))
    same(stoker.open(nameless)[0]["flow"], FLOWS[0])
    same(stoker.open({"x": ["calm/1.flo"]}).decode("x", root=folder)[0]["x"], FLOWS[1])
    table = stoker.open({"x": list(map(encoded, FLOWS[::2]))})
    same(table.window({"x": [0, 1]}).decode("x")[1]["x"], np.stack(FLOWS[2::2]))


@pytest.mark.parametrize("decodes_whole", [False, True])
def test_a_crop_decodes_only_its_box_unless_the_item_is_kept(
    boxes, folder, monkeypatch, decodes_whole
):
    monkeypatch.setattr(item_cache, "FIRST_PASS_BYTES", 0)
    monkeypatch.setattr(registry.MEDIA["flow"], "decodes_whole", lambda *_: decodes_whole)
    table = stoker.open(folder).crop("flow", (2, 5)).select([..., "_origin"])
    loader = stoker.DataLoader(table, 6)
    for axes in ([0] * 6, [0] * 6, []) if decodes_whole else [[3] * 6] * 3:
        boxes.clear()
        [batch] = loader
        pairs = zip(FLOWS, batch["_origin"].tolist(), strict=True)
        expected = [flow[:, top : top + 2, left : left + 5] for flow, (top, left) in pairs]
        same(batch["flow"].numpy(), np.stack(expected))
        assert list(map(len, boxes)) == axes


def test_a_damaged_file_is_named(boxes, folder):
    (folder / "windy/4.flo").write_bytes(encoded(FLOWS[4])[:-1])
    with pytest.raises(stoker.DataError, match=r"4\.flo.*field 'flow'.*truncated"):
        stoker.open(folder, ragged="flow")[:]
