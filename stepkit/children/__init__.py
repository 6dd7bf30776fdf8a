"""Child processes for `check` and `bench`, since TensorFlow fixes its devices and threads once a process."""
