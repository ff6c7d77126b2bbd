"""Recognises train, validation and test data by name, so that they never become one table."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import zip_longest
from typing import NamedTuple

from stoker.errors import DataError, listing
from stoker.storage.listing import joined

# Each split by the words that people use for it.
_WORDS = {
    "train": ("train", "training", "trainset", "traindata", "trainval", "trn"),
    "validation": ("val", "valid", "validation", "validate", "valset", "valdata"),
    "dev": ("dev", "development", "devset"),
    "evaluation": ("eval", "evaluation"),
    "test": ("test", "testing", "testset", "testdata", "tst"),
    "holdout": ("holdout", "heldout"),
}
_SPLIT_OF = {word: split for split, words in _WORDS.items() for word in words}
_STEMS = [word for word in _SPLIT_OF if sum(map(word.startswith, _SPLIT_OF)) == 1]  # shortest
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # in "trainImages" and "TRAIN_2017" too
_NO_DIGITS = str.maketrans("", "", "0123456789")


class SplitName(NamedTuple):
    """What a name such as "seg_train2017" says: the `split`, and the `rest` without its digits."""

    split: str
    rest: str


def split_of(name: str) -> SplitName | None:
    """Return the split that the name of a file or folder holds as a word, if any."""
    for word in _WORD.finditer(name):
        if split := _SPLIT_OF.get(word[0].lower()):
            rest = f"{name[: word.start()]}*{name[word.end() :]}"
            return SplitName(split, rest.translate(_NO_DIGITS).lower())
    return None


def refuse_mixed_splits(paths: Sequence[str], root: str, remedy: str) -> None:
    """Raise if the paths, which were all found under `root`, belong to several splits."""
    # A million paths are searched as one text, and seldom get any further.
    relative = "\0".join(["", *paths]).replace(f"\0{joined(root, '')}", "\0")
    lower = relative.lower()
    if len({_SPLIT_OF[word] for word in _STEMS if word in lower}) < 2:
        return
    kinds = set(relative.replace(os.sep, "/").translate(_NO_DIGITS).split("\0")[1:])
    for level in zip_longest(*(path.split("/") for path in kinds)):
        if splits := _splits_among({name for name in level if name}):
            message = f"it holds several splits ({listing(splits)}), which would be mixed."
            raise DataError(f"{message} {remedy}", root)


def _splits_among(names: Collection[str]) -> list[str]:
    """The splits that names at one depth stand for, if there are several.

    Among classes there may be a "bullet train" and a "test tube". So names count only if they
    differ in nothing else, or if there are no others.
    """
    found = [each for each in map(split_of, names) if each]
    alike = defaultdict(set)
    for split, rest in found:
        alike[rest if len(found) < len(names) else ""].add(split)
    splits = set().union(*(each for each in alike.values() if len(each) > 1))
    return [split for split in _WORDS if split in splits]
