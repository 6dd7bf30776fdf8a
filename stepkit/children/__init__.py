"""Child processes, for what TensorFlow fixes once a process."""
