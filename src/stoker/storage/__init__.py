"""Files, codecs, threads and the memory budget. All file access goes through here."""
