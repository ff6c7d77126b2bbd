"""Decides which rows an epoch reads, in what order and on which rank."""
