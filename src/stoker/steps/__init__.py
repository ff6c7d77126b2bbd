"""One file a step. A step rewrites a request for rows, or turns one batch into another."""
