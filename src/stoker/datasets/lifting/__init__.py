"""Speeds up a Dataset class of the user's own, with batches that equal PyTorch's bit for bit.

`fetcher.py` is the way in. For each batch it first tries to *lift* `__getitem__`: `interpreter.py`
runs its source once for all rows, provided that no step has a side effect. Otherwise it calls a
copy of the function for each row, in which `hooks.py` has replaced a few costly calls.
"""
