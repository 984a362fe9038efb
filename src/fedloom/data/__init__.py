"""Clients as dicts of NumPy arrays, and the ways to get them."""
