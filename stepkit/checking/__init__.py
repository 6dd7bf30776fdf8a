"""`check`: the means to probe a step. `examine` puts the checks in order."""
