"""DataLoader, and the engine behind it."""
