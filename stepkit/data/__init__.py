"""Sources of batches, and the stream that walks them."""
