"""Elimination in the Gaussian algebra, on integer indices. `integrate.py` is the one way in."""
