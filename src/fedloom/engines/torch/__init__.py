"""The engines for PyTorch modules, and for Keras on its torch back end."""
