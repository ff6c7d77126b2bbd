"""The steps of a table, one in each file. A step rewrites a request or transforms a batch."""
