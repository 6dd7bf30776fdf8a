"""What works on recipes and stored runs."""
