"""A run at a URL: its working copy on the local disk, and what keeps the store up to date with it."""
