"""`bench`: `rounds` runs child processes in turns, each `measuring` one thing, and `results` compares them."""
