"""Tensor networks over integer indices: simplify, order, slice and run them."""
