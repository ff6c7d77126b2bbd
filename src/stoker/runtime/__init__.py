"""What the process has: threads, the memory budget, decoded blocks, settings and notices."""
