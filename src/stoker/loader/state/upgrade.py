"""Brings a state that any release has saved to the form that this one saves."""

import copy
from collections.abc import Mapping
from typing import Any

State = dict[str, Any]  # what `state_dict` returns

VERSION = 1


def upgrade(saved: Any) -> State:
    """Return a copy of a saved state with all of today's keys, or raise if it is none."""
    _check_format(saved)
    # A key that is missing means that the run began before its rule, and so must go on without it.
    earlier_rules = {
        "draw_seed": saved.get("seed"),
        "evens_shards": False,
        "seeds_sampler": not saved["batch"],  # an epoch that has not begun can take the rule
    }
    return earlier_rules | copy.deepcopy(dict(saved))


def _check_format(saved: Any) -> None:
    if not isinstance(saved, Mapping) or not isinstance(saved.get("version"), int):
        raise ValueError("this is not the state of a stoker.DataLoader: it has no 'version'")
    if saved["version"] > VERSION:
        raise ValueError(
            f"the state is of a newer format (version: saved {saved['version']}, current "
            f"{VERSION}). Upgrade Stoker."
        )
    for name in ("epoch", "batch", "position"):
        if type(saved.get(name)) is not int or saved[name] < 0:
            raise ValueError(f"the state is damaged: its {name!r} is {saved.get(name)!r}")
