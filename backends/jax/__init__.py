"""Everything that imports JAX."""
