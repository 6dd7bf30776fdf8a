"""Faster ways to the same update."""
