"""The values that a step returns, and its metrics."""
