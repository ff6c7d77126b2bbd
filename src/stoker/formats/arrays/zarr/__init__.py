"""Zarr 2 and 3. The usual codecs are decoded here, and zarr-python reads the rest."""
