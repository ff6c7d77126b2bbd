"""Speeds up a Dataset class of the user's own, with batches that equal PyTorch's bit for bit.

To *lift* `__getitem__` is to run its source once for all rows of a batch. `fetcher.py` decides when
that pays, `interpreter.py` walks the source, and `semantics.py` and `calls.py` carry out its steps.
No step has a side effect, so a batch that is refused halfway can still run as it is written.
"""
