"""Pure functions: which rows, for which rank, at which position."""
