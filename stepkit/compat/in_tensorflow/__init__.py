"""Private names and patches of TensorFlow."""
