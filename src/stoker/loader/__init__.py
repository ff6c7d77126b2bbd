"""DataLoader, and the one way through an epoch: order, fetch, the user's code, pin, device."""
