"""The cache step, and the key under which it keeps rows on disk."""
