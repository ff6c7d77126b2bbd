"""Runs a user's `__getitem__` a row at a time, and keeps the results of its deterministic calls.

A private copy of the function runs eagerly, with the real `self`. Where it reads a file and works
on the result, it holds a deferred value, whose calls are skipped if their outcome has been kept.
Whatever leaves the copy, for the user's objects or a library, is made a real object first.
"""
