"""Orders, draws and saved states are those of the release. See released.py."""

import json

import numpy as np
import pytest
import torch
from released import DRAWS, FIXTURES, STATES, after_state, two_epochs, write_sources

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
