"""All reading of the user's code: its source, its bytecode, and the objects that it can reach."""
