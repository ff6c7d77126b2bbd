"""Orders, draws and saved states are those of the release. See released.py."""

import json

import numpy as np
import pytest
import torch
from torchvision import transforms as v1

import stoker
from tests import vision_files
from tests.released import DRAWS, FIXTURES, STATES, after_state, two_epochs, write_sources

PINNED = json.loads((FIXTURES / "released-42be0f5.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_sources(path := tmp_path_factory.mktemp("released"))
    return path


@pytest.mark.parametrize("name", DRAWS)
def test_draws(folder, name):
    found, expected = two_epochs(DRAWS[name](folder)), PINNED[f"draws: {name}"]
    if name.startswith("resized"):  # the boxes are pinned, and the pixels have a tolerance
        found, expected = ([list(batch.values()) for batch in each] for each in (found, expected))
        np.testing.assert_allclose(found, expected, atol=2)
    else:
        assert found == expected


@pytest.mark.parametrize("name", STATES)
def test_states(folder, name):
    pinned = PINNED[f"state: {name}"]
    torch.manual_seed(99)
    loader = STATES[name](folder)
    loader.load_state_dict(pinned["state"])
    assert pinned["following"] and after_state(loader, loader) == pinned["following"]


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
