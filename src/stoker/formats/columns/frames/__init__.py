"""Columns that lie in memory: frames, Arrow tables and files, and Hugging Face datasets."""
