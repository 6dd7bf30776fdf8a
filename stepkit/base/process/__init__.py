"""What the whole process shares: borrowed settings, signals and memory."""
