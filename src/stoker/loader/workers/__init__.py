"""Runs the user's code on worker processes or threads, and carries its batches back."""
