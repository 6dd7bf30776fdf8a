"""`stepkit bench`: `laps` measures one setting, `heats` runs all in turns, and `results` compares them."""
