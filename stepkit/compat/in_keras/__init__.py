"""Private names and patches of Keras."""
