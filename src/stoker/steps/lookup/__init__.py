"""`lookup`, and the vocabulary that it searches."""
