"""`map`, and how it learns the fields that its function makes, with their meaning."""
