"""Lets Optuna propose the trials, and prune them."""
