"""From the flags of a sweep to its trials."""
