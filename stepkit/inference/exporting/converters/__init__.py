"""The formats that need no TensorFlow either, LiteRT and ONNX: converts a model, and runs the file to check it."""
