"""Converts Datasets of other libraries to tables that give the same batches."""
