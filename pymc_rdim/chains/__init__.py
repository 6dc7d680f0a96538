"""Markov chains on flat vectors: kernels fed with trials. Nothing here knows PyMC."""
