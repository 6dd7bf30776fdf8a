"""The contenders of race.py. Each module has `SETTINGS`, and `run(workload, lap, **setting)`, which trains for ever."""
