"""Orders and saved states are those of ef6e1d2. See released_orders.py."""

import json
from types import SimpleNamespace

import pytest
import torch

from tests.released import FIXTURES, after_state, two_epochs
from tests.released_orders import LOADERS, TRAINERS, UNEVEN, trained, write_more_sources
from tests.servers import Server

PINNED = json.loads((FIXTURES / "released-ef6e1d2.json").read_text())


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    write_more_sources(folder := tmp_path_factory.mktemp("released"))
    with Server(folder) as server:
        yield {"folder": folder, "server": server}


@pytest.fixture
def at(sources, tmp_path):
    return SimpleNamespace(**sources, output=tmp_path)


@pytest.mark.parametrize("name", LOADERS)
def test_orders(at, name):
    assert two_epochs(LOADERS[name](at)) == PINNED[f"order: {name}"]


@pytest.mark.parametrize("name", LOADERS | UNEVEN)
def test_states(at, name):
    pinned = PINNED[f"state: {name}"]
    torch.manual_seed(99)
    loader = (LOADERS | UNEVEN)[name](at)
    loader.load_state_dict(pinned["state"])
    assert pinned["following"] and after_state(loader, loader) == pinned["following"]


@pytest.mark.parametrize("name", TRAINERS)
def test_the_trainer_and_its_checkpoints(at, name):
    pinned = PINNED[f"Trainer: {name}"]
    assert trained(TRAINERS[name](at)) == pinned
    assert pinned[13:] and trained(TRAINERS[name](at), at.output / "checkpoint-13") == pinned[13:]
