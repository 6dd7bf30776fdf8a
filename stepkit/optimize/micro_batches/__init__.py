"""A share of a batch, taken in pieces one after another."""
