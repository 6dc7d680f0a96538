"""Normalised densities that serve as envelopes. Nothing here knows PyMC."""
