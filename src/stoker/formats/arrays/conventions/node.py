"""A group or an array of an HDF5 file or a Zarr store, as far as conventions look at it."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from stoker.arrays import Array
from stoker.errors import DataError
from stoker.sources.layouts import Layout

LEAVE_IT_OUT = "leave out with fields= what needs it"


class NamedAxis(NamedTuple):
    """An axis of an array, and the array that holds its coordinates."""

    name: str | None
    coordinates: "Node | None"


class Node(Protocol):
    @property
    def path(self) -> str:
        """The file or store."""

    @property
    def name(self) -> str:
        """Its path in there."""

    @property
    def parent(self) -> "Node | None": ...

    @property
    def attributes(self) -> Mapping[str, Any]: ...

    @property
    def shape(self) -> tuple[int, ...] | None:
        """None for a group."""

    @property
    def is_unpacked_by_default(self) -> bool:
        """Whether those who read it expect the CF conventions to be applied."""

    def get(self, name: str) -> "Node | None": ...

    def keys(self) -> list[str]: ...

    def axes(self) -> list[NamedAxis]:
        """One for each axis, or none if they have no names."""

    def layout(self) -> Layout: ...

    def values(self) -> Array:
        """Read all of an array, with text of varying length as `str`."""


def text_of(node: Node | None, key: str) -> str | None:
    """Return an attribute, if it is text."""
    value = None if node is None else node.attributes.get(key)
    value = value[0] if getattr(value, "shape", None) == (1,) else value  # type: ignore[index]
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    return str(value) if isinstance(value, str) else None


def items_of(node: Node, key: str) -> Array:
    """Return an attribute as a flat array. JSON's uneven lists give one of objects."""
    try:
        return np.ravel(node.attributes.get(key, ()))
    except ValueError:
        return np.fromiter(node.attributes[key], object)


def error_at(node: Node, message: str) -> DataError:
    return DataError(message, node.path, node.name or None)
