"""Names all that a Hugging Face tokenizer's results depend on, quickly enough for each call."""

import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any, NamedTuple

from stoker.datasets.keeping.shelf import key_of
from stoker.errors import NoFastPath
from stoker.usercode.libraries import package_of

_PARTS = ("normalizer", "pre_tokenizer", "post_processor")
_SPECIAL = "_special_tokens_map"
_SETTINGS = ("dropout", "alpha", "unk_token", "max_input_chars_per_word", "ignore_merges")


class State(NamedTuple):
    """A tokenizer at one time. `key` is empty if its results cannot be kept."""

    key: bytes
    attributes: dict[str, Any]
    parts: list[Any]  # of its backend, which setting an attribute such as `src_lang` replaces
    objects: list[Any]  # which are the same for as long as it is
    size: int


class TokenizerKeys:
    """Serves one epoch. Attributes are compared at each call, and components in each batch."""

    def __init__(self) -> None:
        self.is_on = True
        self._vocabularies: dict[tuple[int, int], tuple[Any, bytes]] = {}
        self._states: dict[int, State] = {}

    def begin_batch(self) -> None:
        self._states = {}

    def state(self, tokenizer: Any) -> State:
        """Raises `NoFastPath` for all but the library's own fast tokenizers."""
        backend = vars(tokenizer).get("_tokenizer")
        if not self.is_on:
            raise NoFastPath("the code uses the tokenizer's backend, which each call changes")
        if package_of(type(tokenizer).__module__) != "transformers":
            raise NoFastPath("the tokenizer is of the user's own class")
        if type(backend) is not getattr(sys.modules.get("tokenizers"), "Tokenizer", None):
            raise NoFastPath("the tokenizer is written in Python")
        if not (state := self._state_of(tokenizer)).key:
            raise NoFastPath("the tokenizer is random, or has parts that are written in Python")
        return state

    def _state_of(self, tokenizer: Any) -> State:
        attributes = vars(tokenizer)
        backend, special = attributes["_tokenizer"], attributes.get(_SPECIAL, {})
        now, size = [tokenizer, *attributes.values(), *special.values()], backend.get_vocab_size()
        seen = self._states.get(id(tokenizer))
        if seen and (size, len(now)) == (seen.size, len(seen.objects)):
            if all(map(is_, now, seen.objects)):
                return seen
        copy = attributes | {_SPECIAL: special.copy()} if special else attributes.copy()
        key, parts = self._new_key(tokenizer, backend), _parts_of(backend)
        self._states[id(tokenizer)] = state = State(key, copy, parts, now, size)
        return state

    @contextmanager
    def as_it_was(self, tokenizer: Any, then: State) -> Iterator[bool]:
        """Put a tokenizer back for a while. Yield whether it then has its earlier key."""
        if self._state_of(tokenizer).key == then.key:
            yield True
            return
        attributes, backend = vars(tokenizer), then.attributes["_tokenizer"]
        parts = _parts_of(backend)
        try:
            _set(tokenizer, then.attributes.copy(), backend, then.parts)
            yield self._new_key(tokenizer, backend) == then.key
        finally:
            _set(tokenizer, attributes, backend, parts)

    def _new_key(self, tokenizer: Any, backend: Any) -> bytes:
        settings = [getattr(backend.model, name, None) for name in _SETTINGS]
        if any(settings[:2]) or any(map(callable, vars(tokenizer).values())):
            return b""
        # Each call sets the backend's truncation and padding anew, and notes what it warned of.
        attributes = vars(tokenizer) | {"_tokenizer": None, "deprecation_warnings": None}
        try:
            parts = [part and part.__getstate__() for part in _parts_of(backend)]
            added = backend.get_added_tokens_decoder()
            which = id(backend), backend.get_vocab_size(False)
            if which not in self._vocabularies:
                self._vocabularies[which] = backend, key_of(backend.model.__getstate__())
        except Exception:  # a component that is written in Python raises a plain one
            return b""
        text = repr([type(tokenizer), attributes, settings, sorted(added.items())])
        return key_of(pickle.dumps([self._vocabularies[which][1], parts]) + text.encode())


def _parts_of(backend: Any) -> list[Any]:
    return [getattr(backend, name) for name in _PARTS]


def _set(tokenizer: Any, attributes: dict[str, Any], backend: Any, parts: list[Any]) -> None:
    object.__setattr__(tokenizer, "__dict__", attributes)
    for name, part in zip(_PARTS, parts, strict=True):
        if part is not None or getattr(backend, name) is not None:
            setattr(backend, name, part)
