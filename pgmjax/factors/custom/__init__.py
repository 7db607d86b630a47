"""CPDs that a user writes: annotated fields, and one method in `jax.numpy`."""
