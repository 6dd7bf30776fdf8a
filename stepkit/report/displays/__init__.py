"""What a run shows as it goes: in a file, a terminal or a notebook."""
