"""Reads PyTorch's Datasets: those of well-known libraries, and classes of the user's own."""
