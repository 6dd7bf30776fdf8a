"""What a step is made of: its members, its state, its updates and its devices."""
