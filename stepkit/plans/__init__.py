"""The ways to run a step, each behind `advance(n)`."""
