"""Several machines: finding the other workers, and staying in step with them."""
