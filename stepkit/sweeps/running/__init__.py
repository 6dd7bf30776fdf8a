"""Trains the trials in child processes, several at a time."""
