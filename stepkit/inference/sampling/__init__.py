"""Draws samples from a trained step, and writes them as pictures or arrays."""
