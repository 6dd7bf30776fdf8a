"""The command line. Only a command that needs TensorFlow imports it."""
