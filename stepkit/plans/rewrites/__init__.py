"""Changes to a traced step that make it faster, and leave its update as it is but for rounding."""
