"""`decode`, and how it finds the files and frames of a field."""
