"""Formats with a record a line: JSON Lines and CSV, plain or compressed."""
