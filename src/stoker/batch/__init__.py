"""The types that make up a batch, the selection of parts of rows, and conversion to torch."""
