"""How many threads an op gets. TensorFlow fixes that as it starts, so other numbers are timed in child processes."""
