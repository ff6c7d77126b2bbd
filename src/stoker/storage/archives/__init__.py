"""Zip and plain tar archives as folders, whose members have paths such as "a.zip/train/1.jpg"."""
