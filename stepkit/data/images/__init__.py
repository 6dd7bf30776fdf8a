"""`stepkit.images`: named data sets, files of arrays and folders, as batches."""
