"""Tables and CPDs, and the blocks that models are made of."""
