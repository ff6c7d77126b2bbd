"""Orders, splits and saved states are those of the release. See released.py."""

import json

import pytest
import torch
from torchvision import transforms as v1

import stoker
from tests import vision_files
from tests.released import (
    FIXTURES,
    ORDERS,
    STATES,
    after_state,
    two_epochs,
    without_draws,
    write_sources,
)

PINNED = json.loads((FIXTURES / "released-42be0f5.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_sources(path := tmp_path_factory.mktemp("released"))
    return path


def rows_of(batches):
    return list(map(without_draws, batches))


@pytest.mark.parametrize("name", ORDERS)
def test_orders(folder, name):
    assert rows_of(two_epochs(ORDERS[name](folder))) == rows_of(PINNED[f"order: {name}"])


@pytest.mark.parametrize("name", STATES)
def test_states(folder, name):
    pinned = PINNED[f"state: {name}"]
    torch.manual_seed(99)
    loader = STATES[name](folder)
    loader.load_state_dict(pinned["state"])
    assert pinned["following"]
    assert rows_of(after_state(loader, loader)) == rows_of(pinned["following"])


@pytest.mark.parametrize(
    "pinned", json.loads((FIXTURES / "unfused-states-42be0f5.json").read_text())
)
def test_a_state_from_before_a_transform_was_known_resumes_on_the_same_rows(tmp_path, pinned):
    dataset = vision_files.make(
        "ImageFolder", tmp_path, v1.Compose([v1.ColorJitter(0.4), v1.ToTensor()])
    )
    dataset.samples = [(path, row) for row, (path, _) in enumerate(dataset.samples)]
    loader = stoker.DataLoader(dataset, 3, True, num_workers=pinned["workers"], seed=pinned["seed"])
    loader.load_state_dict(pinned["state"])
    assert "fused" in loader.explain() and [rows.tolist() for _, rows in loader] == pinned["rows"]
