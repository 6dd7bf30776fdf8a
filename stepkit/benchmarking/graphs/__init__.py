"""Counts FLOPs in a graph: `calls` finds the ops that run, `products` knows their cost, and `counter` adds it up."""
