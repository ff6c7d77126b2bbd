"""Formats that hold columns: Parquet, Arrow and data frames."""
