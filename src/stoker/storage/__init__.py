"""Files, their listing and the cache folder. Nothing else opens, stats or lists a path to data."""
