"""`bench`: `timing` measures one setting, `rounds` runs all in turns, and `results` compares them."""
