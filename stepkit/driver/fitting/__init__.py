"""`micro_batches="auto"`: finds the fewest that fit in memory."""
