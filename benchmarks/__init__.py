"""Each workload beside its baselines, in one run. See docs/performance.md for the method."""
