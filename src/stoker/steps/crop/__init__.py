"""`crop`, and how it finds the foreground of a mask."""
