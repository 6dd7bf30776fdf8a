"""What a step is made of: its members, how it is built, and its random draws."""
