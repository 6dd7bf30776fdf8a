"""`--log`: a writer that sends a run to MLflow or W&B.

Each tracker's client runs in a process of its own. There it cannot draw from the run's random generators, take its
signals or its terminal, meet the user's own active run, or keep the run waiting.
"""
