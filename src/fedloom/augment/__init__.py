"""Change and add examples."""
