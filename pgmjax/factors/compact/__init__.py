"""CPDs that are smaller than their tables, and the small tensor networks that they lower to."""
