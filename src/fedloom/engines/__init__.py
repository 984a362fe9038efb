"""Gradients and loops, one engine a framework. No engine knows an algorithm's name."""
