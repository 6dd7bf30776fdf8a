"""The ways in: `train` for a recipe and `fit` for a Keras model. Each resolves what it is given for the driver."""
