"""CSV and TSV: how a file is written is told from its first rows, and Arrow parses the rest."""
