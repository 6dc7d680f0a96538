"""Frozen densities, each beside its fitter."""
