"""Triangular transport maps."""
