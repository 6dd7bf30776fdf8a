"""One module for each kind of data, and `opening`, which tells them apart."""
