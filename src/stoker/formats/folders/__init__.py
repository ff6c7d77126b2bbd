"""From a path to files: which of them are data, and what the names of their folders say."""
