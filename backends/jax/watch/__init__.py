"""`watch` for JAX: a jitted step is read as a jaxpr, and compiled with a few more outputs."""
