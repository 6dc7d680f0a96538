"""NumPy functions for the nodes of a vectorised graph."""
