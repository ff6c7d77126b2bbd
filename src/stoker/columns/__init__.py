"""The few ways in which rows are stored: in place, in chunks, behind slices, a file each."""
