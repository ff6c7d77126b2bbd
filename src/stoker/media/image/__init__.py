"""Decodes batches of images, and runs the operations of their transforms as kernels."""
