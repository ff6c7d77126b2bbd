"""Names all that a Hugging Face tokenizer's results depend on, quickly enough for each call."""

import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any

from stoker.datasets.keeping.shelf import key_of
from stoker.errors import NoFastPath
from stoker.usercode.libraries import package_of

_PARTS = ("normalizer", "pre_tokenizer", "post_processor")
_SETTINGS = ("dropout", "alpha", "unk_token", "max_input_chars_per_word", "ignore_merges")


class TokenizerKeys:
    """Serves one epoch. Attributes are compared at each call, and components in each batch."""

    def __init__(self) -> None:
        self.is_on = True
        self._vocabularies: dict[tuple[int, int], tuple[Any, bytes]] = {}
        self._keys: dict[int, tuple[list[Any], int, bytes]] = {}

    def begin_batch(self) -> None:
        self._keys = {}

    def key(self, tokenizer: Any) -> bytes:
        """Raises `NoFastPath` for all but the library's own fast tokenizers."""
        attributes = vars(tokenizer)
        backend = attributes.get("_tokenizer")
        if not self.is_on:
            raise NoFastPath("the code uses the tokenizer's backend, which each call changes")
        if package_of(type(tokenizer).__module__) != "transformers":
            raise NoFastPath("the tokenizer is of the user's own class")
        if type(backend) is not getattr(sys.modules.get("tokenizers"), "Tokenizer", None):
            raise NoFastPath("the tokenizer is written in Python")
        special = attributes.get("_special_tokens_map", {})
        now = [tokenizer, *attributes.values(), *special.values()]
        size = backend.get_vocab_size()
        seen, seen_size, key = self._keys.get(id(tokenizer), ([], 0, b""))
        if size != seen_size or len(now) != len(seen) or not all(map(is_, now, seen)):
            key = self._new_key(tokenizer, backend)
            self._keys[id(tokenizer)] = now, size, key
        if not key:
            raise NoFastPath("the tokenizer is random, or has parts that are written in Python")
        return key

    @contextmanager
    def as_it_was(self, tokenizer: Any, attributes: dict[str, Any], key: bytes) -> Iterator[bool]:
        """Give a tokenizer its earlier attributes for a while. Yield whether that has its key."""
        now = vars(tokenizer)
        object.__setattr__(tokenizer, "__dict__", attributes)
        try:
            yield self.key(tokenizer) == key
        finally:
            object.__setattr__(tokenizer, "__dict__", now)

    def _new_key(self, tokenizer: Any, backend: Any) -> bytes:
        settings = [getattr(backend.model, name, None) for name in _SETTINGS]
        if any(settings[:2]) or any(map(callable, vars(tokenizer).values())):
            return b""
        # Each call sets the backend's truncation and padding anew, and notes what it warned of.
        attributes = vars(tokenizer) | {"_tokenizer": None, "deprecation_warnings": None}
        try:
            parts = [(part := getattr(backend, name)) and part.__getstate__() for name in _PARTS]
            added = backend.get_added_tokens_decoder()
            which = id(backend), backend.get_vocab_size(False)
            if which not in self._vocabularies:
                self._vocabularies[which] = backend, key_of(backend.model.__getstate__())
        except Exception:  # a component that is written in Python raises a plain one
            return b""
        text = repr([type(tokenizer), attributes, settings, sorted(added.items())])
        return key_of(pickle.dumps([self._vocabularies[which][1], parts]) + text.encode())
