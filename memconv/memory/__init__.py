"""Tools that show where a JAX function's memory goes, and one that lowers it."""
