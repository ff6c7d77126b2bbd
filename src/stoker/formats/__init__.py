"""One file or folder a format: each parses metadata and says where the bytes are."""
