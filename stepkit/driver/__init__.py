"""The outer loop: epochs, evaluation, hooks and saves."""
