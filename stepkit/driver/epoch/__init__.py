"""What the loop does in one epoch: its steps, the evaluation and the hooks."""
