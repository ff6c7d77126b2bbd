"""Stream: rows in the order of their files. A package named `stream` would hide the function."""
