"""`stepkit sweep`: many runs of one recipe, as a grid or a search, and their ranking."""
