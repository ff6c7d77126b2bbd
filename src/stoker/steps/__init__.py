"""The steps of a table, a file or folder each. A step rewrites a request or changes a batch."""
