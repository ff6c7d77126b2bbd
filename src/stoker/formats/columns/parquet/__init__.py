"""Parquet, through Arrow. A row group is a chunk, and only the wanted columns are read."""
