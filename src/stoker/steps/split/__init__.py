"""`split`, and the check that its results have no data in common."""
