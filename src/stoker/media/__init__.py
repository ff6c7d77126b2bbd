"""Decodes items such as images, and keeps them for later epochs."""
