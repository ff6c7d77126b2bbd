"""Turns other people's Datasets into tables that give the same batches."""
