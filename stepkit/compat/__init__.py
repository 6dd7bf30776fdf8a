"""Every private name and every patch of TensorFlow or Keras, and what else depends on their versions."""
