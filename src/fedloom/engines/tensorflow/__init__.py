"""The engine for Keras on TensorFlow."""
