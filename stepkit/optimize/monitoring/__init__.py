"""Looks at the weights and the updates, and changes neither."""
