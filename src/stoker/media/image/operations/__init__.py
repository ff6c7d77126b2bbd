"""The operations that stand in for transforms. `registry.py` says which is which."""
