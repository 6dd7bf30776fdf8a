"""What a user types into an option or a flag, and what was meant by it."""
