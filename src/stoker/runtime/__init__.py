"""What the process has: threads, the memory budget, kept columns, settings and notices."""
