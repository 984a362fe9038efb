"""The engine for Keras on JAX."""
