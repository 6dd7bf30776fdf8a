"""The outer loop: restore, epochs, evaluate, hooks, save."""
