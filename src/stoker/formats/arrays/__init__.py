"""Formats that hold arrays: NumPy, PyTorch, HDF5 and Zarr."""
