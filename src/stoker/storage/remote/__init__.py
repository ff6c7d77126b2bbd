"""Objects in buckets and on web servers: how they are listed, fetched and mirrored on disk."""
