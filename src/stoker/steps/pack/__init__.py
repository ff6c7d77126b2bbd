"""`pack`, and where it puts each document."""
