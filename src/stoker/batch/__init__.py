"""What a batch is made of, which part of a row is wanted, and the way from NumPy to torch."""
