"""`map`, and what its function keeps of the meaning of fields."""
