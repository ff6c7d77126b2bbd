"""Videos, through PyAV: an index of the frames, and seeking by it."""
