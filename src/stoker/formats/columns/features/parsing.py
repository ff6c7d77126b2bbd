"""The features that Hugging Face declares for Arrow columns, at any depth of lists and records."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from stoker.batch.meaning import NO_MEANING, Meaning
from stoker.formats.columns import arrow
from stoker.formats.columns.features import image_records
from stoker.formats.options import holder

Features = dict[str, Any]  # as `datasets.Features.to_dict` gives them
Decode = Callable[[Any], Any]

_LISTS = ("List", "LargeList", "Sequence")
_ARRAYS = ("Array2D", "Array3D", "Array4D", "Array5D")


@dataclass(frozen=True)
class Feature:
    """What a file says of a column besides its type. `decode` takes one value that is not None."""

    meaning: Meaning = NO_MEANING
    decode: Decode | None = None
    is_image: bool = False
    mode: str | None = None  # Pillow's, to which an image is converted
    sound: Mapping[str, object] | None = None  # the options with which `decode` starts
    length: int | None = None  # of the first axis of an array


PLAIN = Feature()


def in_schema(schema: Any) -> Features:
    """Return the features that `datasets` has written into an Arrow schema, if any."""
    with suppress(ValueError, LookupError, TypeError):
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


def feature_of(name: str, features: Features, schema: Any) -> Feature:
    """Return the feature of a column, or of a struct's member such as "a/b"."""
    if not features or _name_of(features.get(name)) == "Value":
        return PLAIN
    top = holder(name, schema.names)
    declared, kind = features.get(top), schema.field(top).type
    for member in name[len(top) :].split("/")[1:]:
        declared, kind = _members(declared).get(member), kind.field(member).type
    return _parse(declared, kind)


def _parse(declared: Any, kind: Any) -> Feature:
    """A feature counts only if it fits the type: other programs copy it, whatever they change."""
    if isinstance(kind, pa.BaseExtensionType):
        kind = kind.storage_type
    name, settings = _name_of(declared), declared if isinstance(declared, dict) else {}
    if (
        name == "ClassLabel"
        and pa.types.is_integer(kind)
        and _all(settings.get("names"), str | int)
    ):
        return Feature(Meaning(names=list(settings["names"]), is_label=True))
    if name == "Json" and settings.get("decode", True) and arrow.text_kind(kind):
        return Feature(decode=json.loads)
    if name in _ARRAYS and arrow.is_list(kind):
        match settings.get("shape"):
            case [int(length), *_] if 0 <= length < 1 << 31:
                return Feature(length=length)
    if name in _LISTS and arrow.is_list(kind):
        item = _parse(_item_of(declared), kind.value_type)
        return Feature(item.meaning, item.decode and partial(_decode_items, item.decode))
    if not pa.types.is_struct(kind):
        return PLAIN
    types = {each.name: each.type for each in kind}
    if name == "Image" and settings.get("decode", True) and _is_file_record(types):
        mode = str(settings["mode"]) if settings.get("mode") else None
        return Feature(decode=partial(image_records.decode, mode), is_image=True, mode=mode)
    if name == "Audio":
        mono = settings.get("num_channels") == 1 or bool(settings.get("mono"))
        return Feature(sound={"rate": settings.get("sampling_rate"), "mono": mono})
    members = {n: _parse(each, types[n]) for n, each in _members(declared).items() if n in types}
    meanings = {n: each.meaning for n, each in members.items() if each.meaning != NO_MEANING}
    decodes = {n: each.decode for n, each in members.items() if each.decode}
    decode = partial(_decode_members, decodes) if decodes else None
    return Feature(Meaning(members=meanings or None), decode)


def _is_file_record(types: dict[str, Any]) -> bool:
    kinds = {"bytes": "bytes", "path": "text"}
    return types.keys() == kinds.keys() and all(
        pa.types.is_null(kind) or arrow.text_kind(kind) == kinds[n] for n, kind in types.items()
    )


def _name_of(declared: Any) -> str | None:
    """Return the class of a feature, or None for a record, which may have a member "_type"."""
    if isinstance(declared, list):
        return "List"
    name = declared.get("_type") if isinstance(declared, dict) else None
    return name if isinstance(name, str) else None


def _item_of(declared: Any) -> Any:
    return next(iter(declared), None) if isinstance(declared, list) else declared.get("feature")


def _all(items: Any, kind: Any) -> bool:
    return isinstance(items, list) and all(isinstance(item, kind) for item in items)


def _members(declared: Any) -> Features:
    """Before `datasets` 4, a `Sequence` of records was stored as a record of lists."""
    if (name := _name_of(declared)) == "Sequence":
        return {member: [each] for member, each in _members(_item_of(declared)).items()}
    return declared if name is None and isinstance(declared, dict) else {}


def _decode_items(decode: Decode, items: Any) -> list[Any]:
    return [None if item is None else decode(item) for item in items]


def _decode_members(decodes: dict[str, Decode], record: dict[str, Any]) -> dict[str, Any]:
    return record | {n: decode(record[n]) for n, decode in decodes.items() if record[n] is not None}
