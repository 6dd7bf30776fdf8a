"""Common mistakes in a step, seen while it is traced, and told with their fix."""
