"""What a step is, how it is asked for rows, and the plan that answers a request."""
