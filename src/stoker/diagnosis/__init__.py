"""`stoker.doctor`: measures a loader, names the causes of its slowness, and tries the remedies."""
