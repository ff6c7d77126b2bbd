"""Runs a user's `__getitem__` a row at a time, and keeps the results of its deterministic calls.

A private copy of the function runs eagerly, with the real `self`. Where it reads a file and works
on the result, it holds a deferred value, whose calls are skipped if their outcome has been kept.
Whatever leaves the copy, for the user's objects or a library, is made a real object first.

| Word | Meaning |
|---|---|
| site | A call, operator or attribute in a copy, at which Stoker may step in |
| chain | A reader's call, and the known calls on its result. Each is a *step*, and has a key |
| record | What is noted of a step's result, so that the step can be skipped |
| shelf | The records and kept values, in the cache of items |
| trial | A row that watches the generators, to learn which steps follow a random draw |
| check | A pass's first row that reads. It skips nothing, and is compared with the shelf |
"""
