"""`minimize`, and all that is behind it."""
