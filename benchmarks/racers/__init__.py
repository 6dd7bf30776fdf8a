"""The contenders of race.py. Each module has `run(workload, lap, **setting)`, which trains for ever."""
