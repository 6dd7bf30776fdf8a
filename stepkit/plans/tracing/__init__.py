"""One call of a step's method, and its graphs."""
