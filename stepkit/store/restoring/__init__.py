"""Puts a checkpoint, or a Keras file, into a step."""
