"""What `pad` and `pack` fill each field with."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stoker.arrays import Array
from stoker.batch.field import Field
from stoker.errors import DataError, listing
from stoker.query.step import Schema

IGNORED_LABEL = -100  # the `ignore_index` of PyTorch's losses

_LEFT_OUT_OF_DICTS = ("labels", "attention_mask")
# What Hugging Face's tokenizers and collators fill with. A name may have a prefix, as `decoder_`.
_CONVENTIONS = {
    **dict.fromkeys(("labels", "label", "label_ids"), IGNORED_LABEL),
    **dict.fromkeys(("attention_mask", "completion_mask", "assistant_masks", "loss_mask"), 0),
    **dict.fromkeys(("attention_masks", "attn_mask", "input_mask", "assistant_mask"), 0),
    **dict.fromkeys(("token_type_ids", "position_ids"), 0),
    "special_tokens_mask": 1,
}
_REMEDIES = {
    "text": "Turn text into ids first, with .lookup or .map.",
    "object": "Some rows may be null or of mixed types. Make them all lists in .map.",
}


def conventional_fill(name: str) -> int | None:
    """Return what a field of this name is filled with in place of a pad id, if it has its own."""
    return next(
        (fill for end, fill in _CONVENTIONS.items() if f"_{name}".endswith(f"_{end}")), None
    )


def fill_values(schema: Schema, names: Sequence[str], value: Any) -> dict[str, Array]:
    """Return each field's fill value in its dtype. `value` is a pad id, or a dict by field."""
    if not names:
        raise ValueError("expected the name of at least one field")
    fields = {name: schema.field(name) for name in names}
    if isinstance(value, Mapping):
        _check_names(value, names)
        fills = {name: value.get(name, conventional_fill(name)) for name in names}
    elif len(names) == 1 and isinstance(value, int | float | np.number) and not value >= 0:
        fills = {names[0]: value}  # no pad id, but a marker that can only be meant for this field
    else:
        fills = {name: _beside_pad_id(name, field, value) for name, field in fields.items()}
    return {name: _in_dtype(name, field, fills[name]) for name, field in fields.items()}


def _check_names(value: Mapping[str, Any], names: Sequence[str]) -> None:
    if stray := value.keys() - set(names):
        raise ValueError(f"value= names {listing(sorted(stray))}, which is not among the fields")
    if missing := [name for name in names if name not in (*value, *_LEFT_OUT_OF_DICTS)]:
        raise ValueError(
            f"value= has no fill value for {listing(missing)}. Add one: a dict must name each "
            "field but labels and attention_mask."
        )


def _beside_pad_id(name: str, field: Field, pad_id: Any) -> Any:
    fill = conventional_fill(name)
    return pad_id if fill is None or field.dtype.kind in "OSUMm" else fill


def _in_dtype(name: str, field: Field, fill: Any) -> Array:
    if not field.shape or (field.dtype.hasobject and not isinstance(fill, str)):
        remedy = _REMEDIES.get(field.kind, "To cut a sequence into rows, use .window.")
        raise DataError(f"expected lists of numbers, found {field}. {remedy}", field=name)
    if fill is None and field.dtype.kind in "biu":
        raise ValueError("value is None. If the tokenizer has no pad token, use its EOS token.")
    with np.errstate(invalid="ignore"):
        converted: Array = np.array(fill).astype(field.dtype)
    if field.dtype.kind in "biu" and converted != fill:
        raise ValueError(
            f"the field {name!r} is {field.dtype}, which cannot hold {fill!r}. Put "
            f".cast({{{name!r}: {np.array(fill).dtype.name!r}}}) first, or give it another fill "
            f"with value={{{name!r}: ...}}."
        )
    return converted
