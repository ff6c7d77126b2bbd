"""Readers that all formats share, for rows stored in place, in chunks, as blobs or a file each."""
