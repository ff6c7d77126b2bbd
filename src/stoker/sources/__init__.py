"""The few ways in which rows are stored: in place, in chunks, as blobs, a file each."""
