"""Refuses Zarr metadata that breaks the specification, or has an extension that Stoker lacks.

A chunk that is not found counts as unwritten. So all that decides the names of chunks must be
right, or an array would read as its fill value with no error.
Unusual types and codecs are left to zarr-python, which refuses those that it does not know.
"""

import os
from typing import Any

from stoker.errors import DataError

_SHARED_KEYS = {"zarr_format", "node_type", "attributes"}
_GROUP_KEYS = _SHARED_KEYS | {"consolidated_metadata"}
_ARRAY_KEYS = _SHARED_KEYS | {"shape", "data_type", "fill_value", "codecs", "dimension_names"}
_ARRAY_KEYS |= {"chunk_grid", "chunk_key_encoding", "storage_transformers"}
_MOST_AXES = 32


def check_document(document: dict[str, Any], path: str) -> None:
    """Check what has been read from a `zarr.json`, a `.zarray` or a `.zgroup`."""

    def require(key: str, holds: bool) -> None:
        if not holds:
            raise damaged(path, f"its {key} is {document.get(key)!r:.100}")

    name, shape = os.path.basename(path), document.get("shape")
    is_new = name == "zarr.json"
    require("zarr_format", document.get("zarr_format") == (3 if is_new else 2))
    is_array = document.get("node_type") == "array" if is_new else name == ".zarray"
    if is_new:
        require("node_type", is_array or document.get("node_type") in ("group", None))
        require("attributes", isinstance(document.get("attributes") or {}, dict))
        _check_extensions(document, _ARRAY_KEYS if is_array else _GROUP_KEYS, path)
    if not is_array:
        return require("shape", "shape" not in document)
    require("shape", _are_sizes(shape, 0))
    assert isinstance(shape, list)
    if is_new:
        chunk = _setting(document, "chunk_grid", "chunk_shape")
        separator = _setting(document, "chunk_key_encoding", "separator")
    else:
        chunk, separator = document.get("chunks"), document.get("dimension_separator")
    # Some writers give an empty array empty chunks.
    fits = _are_sizes(chunk, int(all(shape))) and len(chunk) == len(shape)
    require("chunk_grid" if is_new else "chunks", fits)
    require(
        "chunk_key_encoding" if is_new else "dimension_separator", separator in (None, ".", "/")
    )
    require("dimension_names", isinstance(document.get("dimension_names") or [], list))
    return None


def damaged(path: str, reason: object) -> DataError:
    return DataError(f"Zarr's metadata is damaged ({reason}). Copy or write the store again.", path)


def _check_extensions(document: dict[str, Any], known: set[str], path: str) -> None:
    """One that is unknown may change what the chunks mean, unless it says that it does not."""
    unknown = [(key, value) for key, value in document.items() if key not in known]
    transformers = document.get("storage_transformers") or []
    for each in transformers if isinstance(transformers, list) else [transformers]:
        unknown.append((f"{_name_of(each)} in storage_transformers", each))
    for key, names in (("chunk_grid", ("regular",)), ("chunk_key_encoding", ("default", "v2"))):
        if key in document and (name := _name_of(document[key])) not in names:
            unknown.append((f"{name} in {key}", None))  # these can never be passed over
    for name, value in unknown:
        if not (isinstance(value, dict) and value.get("must_understand") is False):
            raise DataError(
                f"it has the Zarr extension {name:.100}, which a reader must understand, and "
                "Stoker does not. Write the store again without it, or pass stoker.open a dict of "
                "its arrays, opened with a library that knows it.",
                path,
            )


def _name_of(extension: Any) -> Any:
    """An extension without settings may be given by its name alone."""
    return extension.get("name") if isinstance(extension, dict) else extension


def _setting(document: dict[str, Any], key: str, name: str) -> Any:
    extension = document.get(key)
    settings = extension.get("configuration") if isinstance(extension, dict) else None
    return settings.get(name) if isinstance(settings, dict) else None


def _are_sizes(sizes: Any, least: int) -> bool:
    is_list = isinstance(sizes, list) and len(sizes) <= _MOST_AXES
    return is_list and all(type(size) is int and least <= size < 1 << 62 for size in sizes)
