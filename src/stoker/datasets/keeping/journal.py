"""The records that one row has found, and those that it adds.

A *run* is the records of a call and of those that followed from it, which are found together. Runs
are added only if all values that left the row's chains were kept, so that a skipped call hardly
ever has to be made after all.
"""

from typing import Any, NamedTuple

from stoker.datasets.keeping.packing import unpack
from stoker.datasets.keeping.records import SMALL, Record
from stoker.datasets.keeping.shelf import Records
from stoker.datasets.keeping.values import NOTHING, Ledger, Value


class Ready(NamedTuple):
    """What has been read ahead: records, and those contents that are not on the shelf."""

    records: Records
    contents: dict[bytes, Any]


class Journal:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.has_found = self.has_ready = False  # anything on the shelf, or read ahead
        self.recent: set[bytes] = set()  # the keys found that this pass has recorded
        self.new: dict[bytes, Records] = {}  # runs, by their first keys
        self._first_keys: dict[bytes | None, bytes] = {}
        self._worth_recording: set[bytes | None] = set()  # besides the keys of kept values
        self._found: Records = {}
        self._ready = Ready({}, {})

    def find(self, key: bytes) -> Record | None:
        if key not in self._found:
            shelf = self._ledger.shelf
            if shelf is None or (found := shelf.records(key)) is None:
                return None
            self.has_found = True
            self._found.update(found[1])
            if found[0] == shelf.passes:
                self.recent.update(found[1])
        return Record._make(self._found[key])

    def is_of_this_pass(self, key: bytes) -> bool:
        return key in self.recent or key in self._ready.records

    def take_over(self, ready: Ready) -> None:
        self.has_ready = True
        self._found.update(ready.records)
        self._ready.records.update(ready.records)
        self._ready.contents.update(ready.contents)

    def ready_content(self, key: bytes) -> Any:
        """Return what has been read ahead for a call, once, or else `NOTHING`."""
        return self._ready.contents.pop(key, NOTHING)

    def add(self, key: bytes, parents: list[Value], new: Record) -> None:
        """Note a call that has been made. A row that is a check compares it with its record."""
        shelf = self._ledger.shelf
        self._worth_recording.update(parent.key for parent in parents[:-1])
        if not self._ledger.is_check or shelf is None or (old := self.find(key)) is None:
            first = self._first_keys.get(parents[-1].key, key) if parents else key
            self._first_keys[key] = first
            self.new.setdefault(first, {})[key] = tuple(new)
        elif (old.role, old.kind, old.facts) != (new.role, new.kind, new.facts):
            shelf.has_differed = True
        elif new.role == SMALL:
            shelf.check(old.small, unpack(new.small))

    def keep_small(self, key: bytes) -> None:
        """Keep a value that is part of its record."""
        self._ledger.has_kept = True
        self._worth_recording.add(key)

    def finish(self) -> bool:
        """Record the row's new calls, and return whether the shelf now has all that it needs."""
        ledger, shelf = self._ledger, self._ledger.shelf
        if not self.new or shelf is None:
            return self.has_found or (ledger.has_kept and ledger.is_whole)
        if not (ledger.has_kept and ledger.is_whole and shelf.is_open):
            return False
        firsts = {self._first_keys.get(key) for key in (*ledger.used, *self._worth_recording)}
        for key, run in self.new.items():
            if key in firsts:
                shelf.record(key, run)
        return True
