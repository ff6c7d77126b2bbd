"""Decodes items, such as images, behind one protocol, and keeps them for later epochs."""
