"""What a sweep has found: the ranking, and its tables."""
