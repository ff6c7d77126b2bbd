"""All that the results of a Hugging Face tokenizer depend on, for the key of a disk cache."""

import json
import sys
from contextlib import suppress
from typing import Any

# Code that uses these can see the settings that the last call of the tokenizer has left behind.
BACKEND_NAMES = ("backend_tokenizer", "_tokenizer")


def tokenizer_state(value: Any) -> str | None:
    """Return the state of a fast tokenizer of the libraries' own classes, or else None."""
    kind = type(value)
    library = sys.modules.get(kind.__module__.partition(".")[0])
    backend_type = getattr(sys.modules.get("tokenizers"), "Tokenizer", None)
    # A component that is written in Python cannot be serialised, and raises a plain Exception.
    with suppress(Exception):
        if kind is backend_type:
            state = [value, value.encode_special_tokens]
        elif library is sys.modules["transformers"] and getattr(library, kind.__name__) is kind:
            state = _state_of_wrapper(value, backend_type)
        else:
            return None
        versions = [library.__version__, sys.modules["tokenizers"].__version__]  # type: ignore[union-attr]
        return json.dumps([versions, state], sort_keys=True, default=_state_of_component)
    return None


def _state_of_wrapper(tokenizer: Any, backend_type: Any) -> list[Any]:
    attributes = dict(vars(tokenizer))
    if type(backend := attributes.pop("_tokenizer")) is not backend_type:
        raise TypeError
    # Each call sets truncation and padding anew from its arguments, and notes what it warned of.
    settings = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    return [settings, attributes | {"deprecation_warnings": None}]


def _state_of_component(component: Any) -> Any:
    if type(component).__module__.partition(".")[0] != "tokenizers":
        raise TypeError
    state = component.__getstate__()
    return json.loads(state) if isinstance(state, bytes) else state
