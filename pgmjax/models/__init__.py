"""The kinds of model: validation, conversions and thin methods."""
