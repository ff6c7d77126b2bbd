"""Formats that are archives: WebDataset's shards, and the zips of NumPy and torch."""
