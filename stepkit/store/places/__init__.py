"""Where a run can lie: in a folder, or at a URL. Nothing here imports TensorFlow."""
