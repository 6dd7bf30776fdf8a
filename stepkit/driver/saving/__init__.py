"""What goes into a checkpoint, when one is made, and the run folder that takes it."""
