"""Episodes of several turns: their tokens, their tool calls, and the workers in which environments run."""
