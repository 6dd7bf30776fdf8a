"""Running the step compiled: the two plans, their checks, their shapes, and a copy for observers."""
