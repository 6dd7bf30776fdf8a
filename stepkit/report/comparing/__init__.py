"""What `stepkit show` makes of stored runs: tables for a terminal, and a page. None of it needs TensorFlow."""
